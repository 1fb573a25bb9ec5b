"""The prefix cache on disk, which outlasts a switch of models and a restart."""
