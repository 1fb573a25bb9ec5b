"""Learns a model's dialect from its chat template."""
