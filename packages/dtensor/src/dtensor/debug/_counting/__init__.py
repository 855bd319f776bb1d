"""The parts of `CommDebugMode`, which is in `debug/_counts.py`."""
