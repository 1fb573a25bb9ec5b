"""PyTorch with the weights split among ranks by DeepSpeed's ZeRO-3."""
