"""The tokenizers that the engine can use, behind one interface."""
