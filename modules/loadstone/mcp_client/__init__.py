"""MCP servers, whose tools a chat may use: how they are given, who may use them, and the connections to them."""
