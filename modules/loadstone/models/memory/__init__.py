"""What goes where: pure functions of a model's headers and a machine's description."""
