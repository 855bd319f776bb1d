"""From an operator and layouts to a plan: pure functions of metadata, the same on all ranks."""
