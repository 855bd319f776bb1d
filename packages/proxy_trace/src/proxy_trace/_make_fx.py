"""`make_fx`: runs a function once under the recorder, and packages the graph."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from proxy_trace._convention import Convention, requires_grad_of
from proxy_trace._errors import TraceError, line_of, refusal
from proxy_trace._graph.builder import GraphBuilder
from proxy_trace._graph.fakes import Fakes
from proxy_trace._graph.module_stack import ModuleStack
from proxy_trace._module import TracedModule
from proxy_trace._recording.composites import Composites
from proxy_trace._recording.grad_tracker import GradTracker
from proxy_trace._recording.gradients import GradientLog, detach_untracked
from proxy_trace._recording.inputs import Input
from proxy_trace._recording.outputs import check_containers, is_computed, is_size, output_of
from proxy_trace._recording.reads import ReadWatcher
from proxy_trace._recording.recorder import Decompositions, Recorder
from proxy_trace._recording.surroundings import Surroundings, Unwatched
from proxy_trace._signature import CallForm
from proxy_trace._specs import flat_values, result_spec, symbols_of
from proxy_trace._torch import is_undecidable, needs_fixed_sizes, redispatches
from subclass_core._internals import dispatch_modes, enable_python_dispatcher, pytree


@dataclass(frozen=True)
class _Options:
    decompositions: Decompositions
    tracing_mode: str
    guard_reads: bool
    record_stack_traces: bool
    pre_dispatch: bool
    record_module_stack: bool
    follow_state: bool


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
    follow_state: bool = True,
) -> Callable[..., TracedModule]:
    """Return a function that traces `f` on example arguments into a graph of ATen operators.

    Args:
        f: A function or a module. It runs once.
        decomposition_table: Maps an operator to a function that is traced in its place. The
            function may return `NotImplemented` to keep the operator.
        tracing_mode: "real" runs `f` on the examples' memory. "fake" runs it on tensors without
            data, and then puts back the objects that it changed, as `PythonState` does.
            "symbolic" does too, and computes sizes in the graph, so that it holds for other sizes.
        _allow_non_fake_inputs: Has no effect: `f` may always close over real tensors.
        pre_dispatch: Keep composite operators, such as `linear`, whole.
        record_module_stack: Put the running modules in each call's `meta["nn_module_stack"]`.
        _allow_fake_constant: Has no effect: `f` may always close over fake tensors.
        _error_on_data_dependent_ops: If False, `item()`, `tolist()` and branches on data are
            allowed, and each replay checks that they read the same values.
        record_stack_traces: Put the user's frames in each call's `meta["stack_trace"]`.
        proxy_module_inputs: Only False is supported.
        follow_state: If False, the objects around `f` are neither searched nor put back, which
            is quicker. The graph is then only for reading, and calling the module raises.

    Returns:
        A function that takes the example arguments, and returns a `torch.fx.GraphModule` that is
        called like `f`. Such a call raises `TraceError` if it differs from the example in anything
        but the elements of its tensors, or symbolic sizes that pass the guards; or if state that
        `f` reads, such as a module's `training` flag, has changed. Set the module's `check_inputs`
        to False to skip both comparisons.

    Raises:
        TraceError: An option is not supported or, while tracing, the graph would not be faithful.

    Example:
        >>> import torch
        >>> from proxy_trace import TraceError, make_fx
        >>> module = make_fx(lambda x: x.cos() * 2)(torch.ones(2))
        >>> [node.name for node in module.graph.nodes]
        ['x_1', 'cos', 'mul', 'output']
        >>> module(torch.zeros(2))
        tensor([2., 2.])
        >>> try:
        ...     module(torch.zeros(3))
        ... except TraceError as error:
        ...     print(error)
        `x` had shape [2] when the function was traced, but now has shape [3]. ...
    """
    if not callable(f):
        raise TraceError(f"make_fx needs a function or a module, but got a {type(f).__name__}.")
    if tracing_mode not in ("real", "fake", "symbolic"):
        raise TraceError(f"tracing_mode is {tracing_mode!r}. Pass 'real', 'fake' or 'symbolic'.")
    if proxy_module_inputs:
        raise TraceError("proxy_module_inputs=True is not supported. Leave it out.")
    decompositions = dict(decomposition_table.items()) if decomposition_table else {}
    for key in decompositions:
        if hasattr(key, "overloads"):
            raise TraceError(
                f"The decomposition table has the key {key}, which would match no call. Name one "
                f"of its overloads, such as {key}.{key.overloads()[0]}."
            )
    options = _Options(
        decompositions,
        tracing_mode,
        not _error_on_data_dependent_ops,
        record_stack_traces,
        pre_dispatch,
        record_module_stack,
        follow_state,
    )

    @functools.wraps(f, updated=())
    def trace(*args: Any, **kwargs: Any) -> TracedModule:
        return _trace(f, options, args, kwargs)

    return trace


def _trace(
    fn: Callable[..., Any], options: _Options, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> TracedModule:
    if any(isinstance(mode, Recorder) for mode in dispatch_modes()):
        raise refusal(
            "make_fx was called inside another trace.",
            "Use get_isolated_graphmodule, whose graph can be called inside the outer trace.",
        )
    form = CallForm.of(fn, args, kwargs)
    examples = form.leaves(args, kwargs, check=False)
    fakes = None
    if options.tracing_mode != "real":
        tensors = [value for example in examples for value in flat_values(example)]
        fakes = Fakes(tensors, symbolic=options.tracing_mode == "symbolic")
    modules = ModuleStack(fn) if options.record_module_stack else None
    builder = GraphBuilder(fakes, modules, record_stack_traces=options.record_stack_traces)
    log = GradientLog()
    composites = Composites(builder, log) if options.pre_dispatch else None
    named = dict(zip(form.paths, examples, strict=True))
    surroundings = Surroundings(builder, fn, named) if options.follow_state else Unwatched(builder)
    watcher = ReadWatcher(builder, log, composites, surroundings, guard_reads=options.guard_reads)
    recorder = Recorder(builder, log, watcher, options.decompositions)

    inputs = [Input.of(builder, *pair) for pair in zip(form.paths, examples, strict=True)]
    grads = GradTracker(builder, log, inputs)
    for node in list(builder.graph.nodes):
        builder.sizes.define(node.meta.get("val"), node)
    stand_ins = [leaf.stand_in for leaf in inputs]
    args, kwargs = form.with_leaves(args, kwargs, stand_ins)
    grad_enabled = torch.is_grad_enabled()
    known_symbols: set[str] = set().union(*(symbols_of(leaf.spec) for leaf in inputs))

    with ExitStack() as stack:
        # A cast that autocast has cached would enter the graph as a constant, or leave it fake.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        # A GPU's backward pass would run in a thread of its own: beside the CPU's, which records
        # too, and without the user's frames, which errors and stack traces name.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if fakes is not None:
            stack.callback(surroundings.restore)
            stack.callback(grads.restore)
        if known_symbols:
            stack.enter_context(enable_python_dispatcher())
        flat: list[Any] = []
        with _explaining_symbol_errors(), watcher, recorder:
            results, structure = pytree.tree_flatten(fn(*args, **kwargs), is_leaf=is_size)
            results += surroundings.collect_assignments()
            # Flattening a wrapper may run operators, such as the wait of a pending collective.
            specs = [result_spec(leaf, flat) if is_computed(leaf) else None for leaf in results]

        check_containers(form, args, kwargs, stand_ins)
        for leaf in inputs:
            leaf.check_unchanged()
        outputs = tuple(output_of(*pair, stand_ins) for pair in zip(results, specs, strict=True))
        assigned = {
            owner: None if grad is None else result_spec(grad, flat)
            for owner, grad in grads.assigned().items()
        }
        builder.sizes.assert_assumptions()
        nodes = tuple(map(builder.argument, flat))
        builder.graph.output(nodes[0] if structure.is_leaf() and len(nodes) == 1 else nodes)
        if composites is not None:
            composites.collapse()
        builder.sizes.erase_unused()
        conditions = surroundings.conditions(requires_grad_of(examples))
        grad_fields = grads.finish(assigned)
        known_symbols.update(*(symbols_of(s) for s in grad_fields.of_arguments.values() if s))

    if not grad_enabled:
        log.lost = "a function that was traced with gradients off"
    if any(redispatches(type(leaf)) for leaf in (*examples, *results)):
        log.lost = log.lost or "a function that takes or returns a subclass"
    if log.lost is None:
        detach_untracked(builder.graph, log.untracked)

    module = TracedModule(builder.attributes, builder.graph)
    module._convention = Convention(
        form=form,
        inputs=tuple(leaf.spec for leaf in inputs),
        grads=grad_fields,
        tracked=tuple(grad_enabled and wanted for wanted in requires_grad_of(examples)),
        outputs=outputs,
        structure=structure,
        grad_enabled=grad_enabled,
        lost_gradient=log.lost,
        pin_offset=recorder.addresses_storage,
        guards=builder.sizes.guards(known_symbols),
        conditions=conditions,
        assignments=tuple(surroundings.assignments.found),
    )
    if fakes is not None and options.tracing_mode == "symbolic":
        module.shape_env = fakes.mode.shape_env
    module.training = conditions.training is not False
    return module


@contextmanager
def _explaining_symbol_errors() -> Iterator[None]:
    """Turn the errors of code that cannot take a symbolic number into refusals."""
    try:
        yield
    except TypeError as error:
        if not ("unhashable" in str(error) and "SymInt" in str(error)):
            raise
        raise TraceError(
            f"A symbolic size is used as a key.\n  at {line_of(error)}\n"
            "Fix that size with int(), or pass tracing_mode='fake'."
        ) from error
    except RuntimeError as error:
        if not isinstance(error, TraceError) and needs_fixed_sizes(error):
            raise TraceError(
                f"PyTorch cannot run this operator with symbolic sizes.\n  at {line_of(error)}\n"
                "Pass tracing_mode='fake' or 'real'."
            ) from error
        if isinstance(error, TraceError) or not is_undecidable(error):
            raise
        raise TraceError(
            "A Python value or a branch depends on a tensor's data, and fake tensors have none.\n"
            f"  at {line_of(error)}\nKeep it in a tensor (torch.where in place of a branch), or "
            "pass tracing_mode='real' and _error_on_data_dependent_ops=False."
        ) from error
