"""From a request's messages to the parts of its reply: hooks, templates, parsing and tools."""
