"""Carrying plans out on local tensors: dispatch, collectives and aliases."""
