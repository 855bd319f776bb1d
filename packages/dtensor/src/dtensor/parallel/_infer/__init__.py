"""Finding a tensor-parallel plan in a model's graph. `choosing.py` is the entry."""
