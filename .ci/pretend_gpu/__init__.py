"""Devices of type "cuda" for a machine that has none. docs/gpu.md says what they can show."""
