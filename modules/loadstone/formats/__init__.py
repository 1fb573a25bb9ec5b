"""Readers and writers of weights: bytes in, arrays out, no policy."""
