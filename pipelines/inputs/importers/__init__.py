"""The public data sets, from the form their authors ship to vistaray's tables."""
