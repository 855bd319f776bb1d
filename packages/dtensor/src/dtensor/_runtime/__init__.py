"""Carrying a plan out on this rank's local tensors, and what a DTensor shares with its views."""
