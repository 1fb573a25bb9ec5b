"""The HTTP protocols, and the guard in front of every route."""
