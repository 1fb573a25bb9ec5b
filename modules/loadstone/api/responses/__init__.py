"""OpenAI's Responses protocol, which Codex and the Agents SDK speak."""
