"""The parts of `explain`, which is in `debug/_explain.py`."""
