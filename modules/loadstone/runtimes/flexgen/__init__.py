"""PyTorch with the weights streamed from RAM or disk, a block at a time."""
