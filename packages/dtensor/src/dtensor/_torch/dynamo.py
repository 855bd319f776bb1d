"""Dynamo's constants, guards and graph breaks. Importing this module does not load Dynamo."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

# The only way to make Dynamo treat an object of ours as a constant (2.11+).
from torch._library import opaque_object
from torch.compiler import is_dynamo_compiling

from dtensor._torch import Operator, OperatorPacket, tree_flatten
from subclass_core import skip_dynamo
from subclass_core._internals import dynamo_tracer
from subclass_core._internals import in_compiler as in_compiler

_P = ParamSpec("_P")
_R = TypeVar("_R")

graph_nodes: dict[str, Callable[..., Any]] = {}

# Before 2.13 a constant's class needs this base, whose metaclass slows `isinstance` down.
if TYPE_CHECKING or torch.__version__ >= (2, 13):
    _OpaqueBase = object
else:
    from torch._opaque_base import OpaqueBase as _OpaqueBase


class ConstantBase(_OpaqueBase):
    """The base of classes for `register_constant`."""

    if not TYPE_CHECKING and torch.__version__ < (2, 12):

        @property
        def real_obj(self) -> Any:
            """Dynamo asks a constant for this as if it were a stand-in."""
            return self

    def tracing_mode(self) -> str:
        """Unless "real", a graph of subclasses returns a stand-in for a constant (2.13+).

        Only AOTAutograd may get that answer: Dynamo would put no guard on a "real" object.

        :meta private:
        """
        return "real" if is_dynamo_active() and dynamo_tracer().output.should_exit else "fake"


def real_object(value: Any) -> Any:
    """The object for which a compiler has passed a stand-in, or else `value` itself (2.11+)."""
    return getattr(value, "real_obj", value)


def register_constant(cls: type, members: tuple[str, ...], traced: tuple[str, ...] = ()) -> None:
    """Have Dynamo guard on instances by `==`, evaluate `members` and step into `traced`."""
    real = dict.fromkeys(members, opaque_object.MemberType.USE_REAL)
    if not TYPE_CHECKING and torch.__version__ < (2, 12):  # Later ones do so for any other method.
        real |= dict.fromkeys(traced, opaque_object.MemberType.INLINED)
    if hasattr(opaque_object, "register_custom_class"):  # 2.14+
        opaque_object.register_custom_class(cls, typ="constant", members=real)
    else:
        opaque_object.register_opaque_type(cls, typ="value", members=real)


def graph_node(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make `fn` a single node of Dynamo's graphs, through which only AOTAutograd traces.

    Dynamo would trace the backward pass of an `autograd.Function` for a gradient that lies like the
    result, and so miss the communication that any other needs. AOTAutograd traces it with the
    gradient as it really lies. Dynamo is also spared all work on layouts.
    """
    name = f"{fn.__module__}.{fn.__qualname__}"
    graph_nodes[name] = fn

    @functools.wraps(fn)
    @skip_dynamo
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_dynamo_compiling():
            # Registering a function loads Dynamo, so it waits until Dynamo runs this import.
            from dtensor._torch.graph_call import graph_call

            return graph_call(name, *args, **kwargs)  # type: ignore[no-any-return]
        return fn(*args, **kwargs)

    return call


def is_dynamo_active() -> bool:
    """Whether Dynamo is tracing on this thread. Unlike the public test, for code that it runs."""
    return dynamo_tracer() is not None


def is_dynamo_tracing() -> bool:
    """`is_dynamo_active`, but not while the back end compiles what it has traced (2.9+)."""
    return is_dynamo_active() and not dynamo_tracer().output.should_exit


def leave_graph() -> None:
    """Make Dynamo, if it is tracing the caller, leave that call to eager code (2.0+)."""
    if is_dynamo_compiling():
        torch._dynamo.graph_break()


def may_break_graph() -> bool:
    """Whether Dynamo is tracing on this thread, and may leave a call to eager code (2.9+)."""
    tracer = dynamo_tracer()
    return is_dynamo_tracing() and not (tracer.one_graph or tracer.error_on_graph_break)


def when_traced(finish: Callable[[torch.fx.GraphModule], None]) -> bool:
    """Have `finish` see the complete graph, before its guards are built. False if it will already.

    The disk cache's key covers the attributes that it gives the module (2.11+).
    """
    output = dynamo_tracer().output
    if is_new := finish not in (known := vars(output).setdefault("dtensor_finalizers", set())):
        known.add(finish)
        output.add_graph_finalizer(finish)
    return is_new


def guard_on_result(function: Callable[[], object]) -> None:
    """Reuse the graph that Dynamo is making only while a module's `function` gives the same."""
    from torch._dynamo import guards, source

    named = source.AttrSource(dynamo_tracer().import_source(function.__module__), function.__name__)
    result = source.CallFunctionNoArgsSource(named)
    guards.install_guard(result.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def guard_on_function_state(cls: type, attribute: str, update: Callable[..., None]) -> None:
    """Guard the graph that Dynamo is making on an attribute of its function's one `cls()` (2.3+).

    When the graph is complete, and before the guard is built, `update` gets that instance, the
    stand-ins of the inputs by name, and those of all nodes.
    """
    from torch._dynamo import guards, source

    output = dynamo_tracer().output
    if output.frame_state is None or output.export:
        return
    state = output.frame_state.setdefault(cls.__qualname__, cls())

    def finish(module: torch.fx.GraphModule) -> None:
        inputs = {str(each.source): each.fake for each in output.tracked_fakes}
        values = [node.meta.get("example_value") for node in module.graph.nodes]
        update(state, inputs, tree_flatten(values)[0])

    when_traced(finish)
    named = source.GlobalSource(output.install_global_by_id("__dtensor_state", state))
    guard = source.AttrSource(named, attribute).make_guard(guards.GuardBuilder.EQUALS_MATCH)
    guards.install_guard(guard)


def operators_and_values(module: torch.fx.GraphModule) -> tuple[list[Any], list[Any]]:
    """What of `torch.ops` a graph of Dynamo's and its subgraphs name, and their stand-ins."""
    nodes = nodes_and_values(module)
    named = tree_flatten([(node.target, node.args) for node, _ in nodes])[0]
    values = tree_flatten([value for _, value in nodes])[0]
    return [item for item in named if isinstance(item, Operator | OperatorPacket)], values


def nodes_and_values(module: torch.fx.GraphModule) -> list[tuple[torch.fx.Node, Any]]:
    """The nodes of a graph of Dynamo's and of its subgraphs, with their stand-ins."""
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    return [(node, node.meta.get("example_value")) for graph in graphs for node in graph.nodes]


def keep_as_graph_input(size: Any) -> None:
    """Make a symbol an input of the graph that Dynamo is making, read or not (2.11 to 2.14)."""
    output = dynamo_tracer().output
    symbol, tracer = size.node.expr, output.root_tracer
    sources = size.node.shape_env.var_to_sources.get(symbol)
    if output.export or not sources or symbol in tracer.bound_symbols:
        return
    tracer._lift_basic_symbols(size, sources[0])
    # Dynamo drops an input with no user, but keeps a user whose value it has not worked out.
    tracer.graph.call_function(operator.pos, (tracer.bound_symbols[symbol].node,))
