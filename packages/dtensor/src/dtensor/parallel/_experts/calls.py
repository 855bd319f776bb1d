"""Running the experts' own `forward` on other tensors than it was given, and than it holds."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._torch import buffers_of, parameters_of
from dtensor.parallel._experts.forms import Form, count_ids

Compute = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From tokens, their experts' ids and the weights of those, to the sum for each token.

In the sorted form there is one id for each token, the ids ascend, and there are no weights.
"""


class ExpertCall(NamedTuple):
    """One call of a module of so many `experts`."""

    forward: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    form: Form
    experts: int

    def given(self, place: int | str) -> Any:
        return self.args[place] if isinstance(place, int) else self.kwargs[place]

    def run(self, tokens: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
        """The call, with these in place of its tensors. It is a `Compute`."""
        form = self.form
        routing = ids if weights is not None else count_ids(ids, self.experts + 1)[:-1]
        routing = routing.to(self.given(form.routing).dtype)
        values = {form.tokens: tokens, form.routing: routing, form.weights: weights}
        result = self.forward(
            *(values.get(place, value) for place, value in enumerate(self.args)),
            **{name: values.get(name, value) for name, value in self.kwargs.items()},
        )
        if not (isinstance(result, Tensor) and result.ndim == 2 and len(result) == len(tokens)):
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ShardingError(
                f"ExpertParallel needs a result with one row for each token, but {len(tokens)} "
                f"tokens gave {found}. Apply it to the module that only runs the experts."
            )
        return result


@contextlib.contextmanager
def standing_in(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Put `values` in place of the parameters and buffers of those names."""
    before = []
    try:
        for path, value in values.items():
            owner, _, name = path.rpartition(".")
            layer = module.get_submodule(owner)
            table = parameters_of(layer) if name in parameters_of(layer) else buffers_of(layer)
            before.append((table, name, table[name]))
            table[name] = value
        yield
    finally:
        for table, name, value in before:
            table[name] = value


def averaging(tensor: Tensor, ways: int) -> Tensor:
    """A view of `tensor`, whose gradient is divided by `ways`."""
    view = tensor.view_as(tensor)
    if view.requires_grad:
        view.register_hook(lambda grad: None if grad is None else grad / ways)
    return view
