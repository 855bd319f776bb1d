"""A run of a function as a flat program on plain tensors, which can stand in for its next call."""
