"""The sharding rules of PyTorch's operators, one module a family. Importing one registers it."""

from dtensor._rules import (  # noqa: F401
    attention,
    embedding,
    factories,
    joins,
    matmul,
    pointwise,
    reductions,
    reshapes,
    selections,
    softmax,
    views,
)
