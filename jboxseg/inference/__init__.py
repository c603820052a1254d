"""A trained model: its directory, and prediction."""
