"""The inside of a training process. Nothing else imports it, because it imports torch."""
