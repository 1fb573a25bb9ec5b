"""The notebook: one free text, which the model carries on."""
