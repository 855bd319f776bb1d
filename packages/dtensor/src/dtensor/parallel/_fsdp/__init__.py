"""Fully sharded data parallelism. `wrapping.py` is the entry, and `unit.py` runs a module."""
