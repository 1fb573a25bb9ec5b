"""The browser app, and the only importer of Gradio."""
