"""The graph under construction: its nodes, and the fake tensors and sizes that they hold."""
