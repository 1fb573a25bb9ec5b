"""Integer-quantized layers: every stored layout in, one neutral form out."""
