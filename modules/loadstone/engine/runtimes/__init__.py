"""Private. The backends. Each is imported only inside a worker that uses it."""
