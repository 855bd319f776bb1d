"""What `torch.compile` needs in order to trace DTensors."""
