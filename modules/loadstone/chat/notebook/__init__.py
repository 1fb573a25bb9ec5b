"""Notebooks: free texts, which the model carries on."""
