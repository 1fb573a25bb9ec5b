"""What a person does and keeps: conversations, characters, presets and the notebook."""
