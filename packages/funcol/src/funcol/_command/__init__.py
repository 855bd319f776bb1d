"""The parts of `python -m funcol`."""
