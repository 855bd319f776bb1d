"""Checks that a wrapper subclass, built on `WrapperTensor` or not, behaves like a tensor."""

from subclass_core.testing._check import CHECKS, SubclassCheckError, check_subclass

__all__ = ["CHECKS", "SubclassCheckError", "check_subclass"]
