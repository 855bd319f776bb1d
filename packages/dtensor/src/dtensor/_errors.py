"""The package's errors and warnings."""


class ShardingError(RuntimeError, ValueError):
    """A mesh, placement, plan or rule is unusable, or strict mode refused communication.

    It is raised from metadata that all ranks share, so every rank raises it. It is both a
    `RuntimeError` and a `ValueError`, because programs written for PyTorch's DTensor catch either.
    """


class GatherWarning(UserWarning):
    """An operator with no sharding rule gathered 1 MiB or more on every rank.

    The result is right, but costly. It is given once for each operator, and `rule` is the cure.
    """


class CaptureWarning(UserWarning):
    """A captured function runs eagerly. Its results are right, and this says once why and where."""


class EagerOnlyError(ShardingError, NotImplementedError):
    """A graph cannot hold this call. Dynamo answers the second base class with a graph break."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is missing or damaged, or does not fit. All ranks raise.

    Where a file or a folder is missing, the error is also a `FileNotFoundError`.
    """
