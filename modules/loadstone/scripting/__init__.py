"""Private. Imports an extension's script, in the web process or in a worker."""
