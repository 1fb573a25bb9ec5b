"""How each model writes its reasoning and its tool calls, and the readers of those."""
