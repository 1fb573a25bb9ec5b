"""Private. Models that another server runs."""
