"""The package's error and warning."""


class ShardingError(RuntimeError, ValueError):
    """A mesh, placement, plan or rule is unusable, or strict mode refused communication.

    It is raised from metadata that all ranks share, so every rank raises it. It has both bases
    because programs written for PyTorch's DTensor catch one or the other.
    """


class GatherWarning(UserWarning):
    """An operator with no sharding rule gathered a large tensor on every rank."""


class EagerOnlyError(ShardingError, NotImplementedError):
    """A graph cannot hold this call. Dynamo answers the second base class with a graph break."""
