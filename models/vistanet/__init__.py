"""VistaNet: a review's photos point at the sentences that decide its label."""
