"""Collectives of CUDA tensors: the choice of a route, and the one through our kernel."""
