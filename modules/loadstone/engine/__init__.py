"""Private. Worker processes, and the one generation loop that runs in them."""
