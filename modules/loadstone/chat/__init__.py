"""Private. Conversations: templates, fitting to the context, storage and replies."""
