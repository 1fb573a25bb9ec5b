"""Training soft prompts, and finding out what they do."""
