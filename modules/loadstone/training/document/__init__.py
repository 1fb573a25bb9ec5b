"""A document as a soft prompt: its statements, the questions that are made up on them, and what is recalled."""
