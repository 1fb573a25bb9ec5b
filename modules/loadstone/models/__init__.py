"""Finds models, plans their loads, and keeps them running."""
