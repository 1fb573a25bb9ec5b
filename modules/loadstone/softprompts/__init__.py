"""Soft-prompt files and the library of them."""
