"""The inside of an embedding or rerank model's process. Both kinds are called encoders here, whatever their type."""
