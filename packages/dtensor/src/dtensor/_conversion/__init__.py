"""Between plain tensors and DTensors, and between layouts, with their gradients."""
