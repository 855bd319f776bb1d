"""Arithmetic on views, by which kernels read through broadcasts, reshapes and copies."""

from collections.abc import Sequence

from proxy_trace._internals import Sizes, View


def broadcast(view: View, size: Sizes) -> View:
    steps = [step if n > 1 else 0 for n, step in zip(view.size, view.stride, strict=True)]
    return View(view.buffer, view.offset, size, (0,) * (len(size) - len(steps)) + tuple(steps))


def rearranged(view: View, size: Sizes, dims: Sequence[int | None]) -> View:
    """With these of its dimensions, and a stride of 0 for each None."""
    steps = tuple([0 if d is None or view.size[d] == 1 else view.stride[d] for d in dims])
    return View(view.buffer, view.offset, size, steps)


def split(view: View, dim: int, inner: int) -> View:
    """With two dimensions for `dim`, of which the second has `inner` elements."""
    size, stride = view.size, view.stride
    return View(
        view.buffer,
        view.offset,
        (*size[:dim], size[dim] // inner, inner, *size[dim + 1 :]),
        (*stride[:dim], stride[dim] * inner, *stride[dim:]),
    )


def coalesced(views: Sequence[View], keeps_last: bool = False) -> list[View]:
    """Views of one size, in the fewest dimensions and in the order of the first one's memory."""
    size, lead = views[0].size, views[0].stride
    dims = [dim for dim in range(len(size) - keeps_last) if size[dim] > 1]
    sizes: list[int] = []
    steps: list[list[int]] = []
    for dim in sorted(dims, key=lambda dim: -lead[dim]):
        inner = [view.stride[dim] for view in views]
        if steps and steps[-1] == [step * size[dim] for step in inner]:
            sizes[-1] *= size[dim]
            steps[-1] = inner
        else:
            sizes.append(size[dim])
            steps.append(inner)
    if keeps_last or not sizes:
        sizes.append(size[-1] if size else 1)
        steps.append([view.stride[-1] if size else 0 for view in views])
    columns = zip(views, zip(*steps, strict=True), strict=True)
    return [View(view.buffer, view.offset, tuple(sizes), stride) for view, stride in columns]


def through(view: View, target: View, sources: Sequence[View]) -> list[View] | None:
    """The elements of `sources` that a map has put where `view` looks, if strides can say so.

    `target` is the map's coalesced result, which fills its buffer.
    """
    index, rest = [], view.offset
    for step in target.stride:
        place, rest = divmod(rest, step or 1)
        index.append(place)
    last, moves = list(index), []
    for length, step in zip(view.size, view.stride, strict=True):
        step *= length > 1
        dim = next((d for d, own in enumerate(target.stride) if own <= step), len(index) - 1)
        times, rest = divmod(step, target.stride[dim] or 1)
        last[dim] += (length - 1) * times
        if rest or last[dim] >= target.size[dim]:
            return None
        moves.append((dim, times))
    return [
        View(
            source.buffer,
            source.offset + sum(i * step for i, step in zip(index, source.stride, strict=True)),
            view.size,
            tuple([source.stride[dim] * times for dim, times in moves]),
        )
        for source in sources
    ]
