"""Makes smaller copies of a model, and measures what they cost."""
