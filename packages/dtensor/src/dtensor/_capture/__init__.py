"""Captured steps: a call is traced once, and later ones replay it as a flat local program."""
