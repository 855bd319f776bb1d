"""Collectives as PyTorch operators, for autograd, modes and compilers."""
