"""What the tests of inferred plans measure."""

import contextlib

from dtensor import DTensor
from dtensor.debug import CommDebugMode


@contextlib.contextmanager
def counting_inside(blocks):
    """Gives a list that gets the collectives of each call of one of these modules."""
    counts, modes = [], []

    def enter(*_):
        modes.append(CommDebugMode().__enter__())

    def leave(*_):
        modes[-1].__exit__(None, None, None)
        counts.append(dict(modes.pop().get_comm_counts()))

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter))
            hooks.enter_context(block.register_forward_hook(leave, always_call=True))
        yield counts


def share_sharded(blocks):
    """The part of these modules' parameter bytes that no rank holds whole."""
    weights = [weight for block in blocks for weight in block.parameters()]
    split = [w for w in weights if isinstance(w, DTensor) and w.to_local().numel() < w.numel()]
    return sum(w.numel() for w in split) / sum(w.numel() for w in weights)


def largest_error(actual, expected):
    """The largest difference in a list of tensors, as a fraction of the largest expected value."""
    actual = [x.full_tensor() if isinstance(x, DTensor) else x for x in actual]
    differences = [(a - b).abs().max().item() for a, b in zip(actual, expected, strict=True)]
    return max(differences) / max(b.abs().max().item() for b in expected)
