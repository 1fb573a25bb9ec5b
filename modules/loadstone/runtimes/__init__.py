"""The backends that run a model. Each is imported only inside a worker that uses it."""
