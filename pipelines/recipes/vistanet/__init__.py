"""VistaNet, from a table of reviews to its page."""
