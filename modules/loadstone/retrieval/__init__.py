"""Looks things up in documents by their meaning, and quotes what it finds to a model."""
