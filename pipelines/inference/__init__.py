"""Using a trained model. Only `distributed` touches Ray, and only for large tables."""
