"""`make_fx`: runs a function once under the recorder, and packages the graph."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from proxy_trace._builder import GraphBuilder
from proxy_trace._convention import Convention, Output, requires_grad_of
from proxy_trace._errors import TraceError, refusal
from proxy_trace._grad_fields import GradTracker
from proxy_trace._gradients import GradientLog, detach_untracked
from proxy_trace._inputs import Input
from proxy_trace._module import TracedModule
from proxy_trace._objects import tensors_within
from proxy_trace._reads import ReadWatcher
from proxy_trace._recorder import Decompositions, Recorder
from proxy_trace._signature import CallForm
from proxy_trace._specs import flat_values, spec_of
from proxy_trace._torch import active_modes, pytree, redispatches


@dataclass(frozen=True)
class _Options:
    decompositions: Decompositions
    guard_reads: bool
    record_stack_traces: bool


def make_fx(
    f: Callable[..., Any],
    decomposition_table: Decompositions | None = None,
    tracing_mode: str = "real",
    _allow_non_fake_inputs: bool = False,
    *,
    pre_dispatch: bool = False,
    record_module_stack: bool = False,
    _allow_fake_constant: bool = False,
    _error_on_data_dependent_ops: bool = True,
    record_stack_traces: bool = False,
    proxy_module_inputs: bool = False,
) -> Callable[..., TracedModule]:
    """Return a function that traces `f` on example arguments into a graph of ATen operators.

    The result is a `torch.fx.GraphModule` that is called like `f`. It raises `TraceError` when
    a call differs from the example in anything but the elements of its tensors.

    Args:
        f: A function or a module. It runs once, on the examples' memory.
        decomposition_table: Maps an operator to a function that is traced in its place. The
            function may return `NotImplemented` to keep the operator.
        tracing_mode: Only "real" is supported.
        _allow_non_fake_inputs: Concerns fake tensors, so it has no effect in real mode.
        pre_dispatch: Only False is supported.
        record_module_stack: Only False is supported.
        _allow_fake_constant: Concerns fake tensors, so it has no effect in real mode.
        _error_on_data_dependent_ops: If False, `item()`, `tolist()` and branches on data are
            allowed, and each replay checks that they read the same values.
        record_stack_traces: Put the user's frames in each call's `meta["stack_trace"]`.
        proxy_module_inputs: Only False is supported.

    Raises:
        TraceError: An option is not supported or, while tracing, the graph would not be faithful.

    Example:
        >>> graph = make_fx(lambda x: x.cos() * 2)(torch.zeros(2))
        >>> graph(torch.zeros(2))
        tensor([2., 2.])
    """
    if not callable(f):
        raise TraceError(f"make_fx needs a function or a module, but got a {type(f).__name__}.")
    if tracing_mode != "real":
        raise TraceError(f"tracing_mode={tracing_mode!r} is not supported. Pass 'real'.")
    unsupported = {
        "pre_dispatch": pre_dispatch,
        "record_module_stack": record_module_stack,
        "proxy_module_inputs": proxy_module_inputs,
    }
    for name, value in unsupported.items():
        if value:
            raise TraceError(f"{name}={value!r} is not supported. Leave it out.")
    decompositions = dict(decomposition_table.items()) if decomposition_table else {}
    for key in decompositions:
        if hasattr(key, "overloads"):
            raise TraceError(
                f"The decomposition table has the key {key}, which would match no call. Name one "
                f"of its overloads, such as {key}.{key.overloads()[0]}."
            )
    options = _Options(decompositions, not _error_on_data_dependent_ops, record_stack_traces)

    @functools.wraps(f, updated=())
    def trace(*args: Any, **kwargs: Any) -> TracedModule:
        return _trace(f, options, args, kwargs)

    return trace


def _trace(
    fn: Callable[..., Any], options: _Options, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> TracedModule:
    if any(isinstance(mode, Recorder) for mode in active_modes()):
        raise refusal(
            "make_fx was called inside another trace.",
            "Trace the inner function first. Its graph can then be called inside the outer one.",
        )
    builder = GraphBuilder(record_stack_traces=options.record_stack_traces)
    log = GradientLog()
    watcher = ReadWatcher(builder, log, guard_reads=options.guard_reads)
    recorder = Recorder(builder, log, watcher, options.decompositions)

    form = CallForm.of(fn, args, kwargs)
    examples = form.leaves(args, kwargs, check=False)
    inputs = [Input.of(builder, *pair) for pair in zip(form.paths, examples, strict=True)]
    grads = GradTracker(builder, log, inputs)
    stand_ins = [leaf.stand_in for leaf in inputs]
    args, kwargs = form.with_leaves(args, kwargs, stand_ins)
    grad_enabled = torch.is_grad_enabled()

    with watcher, recorder:
        result = fn(*args, **kwargs)
        # Flattening a wrapper may run operators, such as the wait of a pending collective.
        results, structure = pytree.tree_flatten(result)
        flat_results = [flat_values(leaf) for leaf in results if isinstance(leaf, torch.Tensor)]

    _check_containers(form, args, kwargs, stand_ins)
    for leaf in inputs:
        leaf.check_unchanged()
    outputs = tuple(_output(leaf, stand_ins) for leaf in results)
    assigned = grads.assigned()
    flat_results += [flat_values(grad) for grad in assigned.values() if grad is not None]
    nodes = tuple(builder.node_of(tensor) for flat in flat_results for tensor in flat)
    builder.graph.output(nodes[0] if structure.is_leaf() and len(nodes) == 1 else nodes)

    if not grad_enabled:
        log.lost = "a function that was traced with gradients off"
    if any(redispatches(type(leaf)) for leaf in (*examples, *results)):
        log.lost = log.lost or "a function that takes or returns a subclass"
    if log.lost is None:
        detach_untracked(builder.graph, log.untracked)

    describe = functools.partial(spec_of, pin_offset=recorder.addresses_storage)
    grad_fields = grads.finish(assigned, describe)
    module = TracedModule(builder.attributes, builder.graph)
    module._convention = Convention(
        form=form,
        inputs=tuple(describe(example) for example in examples),
        grads=grad_fields,
        tracked=tuple(grad_enabled and wanted for wanted in requires_grad_of(examples)),
        outputs=outputs,
        structure=structure,
        grad_enabled=grad_enabled,
        lost_gradient=log.lost,
    )
    return module


def _check_containers(
    form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any], stand_ins: list[Any]
) -> None:
    try:
        unchanged = all(map(operator.is_, form.leaves(args, kwargs, check=False), stand_ins))
    except TraceError:
        unchanged = False
    if not unchanged:
        raise TraceError(
            "The function changed a list or dict among its arguments, which a replay would not "
            "do. Write to the tensors in place, or return the new container."
        )


def _output(leaf: Any, stand_ins: list[Any]) -> Output:
    argument = next((index for index, given in enumerate(stand_ins) if given is leaf), None)
    if isinstance(leaf, torch.Tensor):
        return Output(spec_of(leaf), argument, requires_grad=leaf.requires_grad)
    if argument is None and tensors_within(leaf):
        raise TraceError(
            f"The function returns a {type(leaf).__name__} that holds tensors, so a replay would "
            "return the example's. Return the tensors, or register the type as a pytree node."
        )
    return Output(constant=leaf)
