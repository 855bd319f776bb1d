"""Styles that shard no parameter, and only place a module's inputs or outputs."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, final

from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor.parallel._tensor.inputs import as_dtensor, placed_along
from dtensor.parallel._tensor.style import ParallelStyle

_Layouts = Placement | Sequence[Placement | None]
_Named = Mapping[str, Placement | None]


@final
class PrepareModuleInput(ParallelStyle):
    """Moves a module's inputs to where it needs them.

    Args:
        input_layouts: How each positional input lies if it is plain. None leaves an input alone.
        desired_input_layouts: Where each is moved to. None only makes it a DTensor.
        input_kwarg_layouts: The same as `input_layouts`, by keyword.
        desired_input_kwarg_layouts: The same as `desired_input_layouts`, by keyword.
        use_local_output: Pass local tensors to the module in place of DTensors.

    Raises:
        ShardingError: A layout is not a placement, or the given and the desired ones do not pair
            up. When the module is called: it gets another number of positional inputs, or a layout
            is given for something other than a tensor.

    Example:
        >>> import torch, dtensor, funcol
        >>> from dtensor import Replicate, Shard
        >>> from dtensor.parallel import PrepareModuleInput, parallelize_module
        >>> gather = PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Replicate())
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     module = parallelize_module(torch.nn.Identity(), mesh, gather)
        ...     return module(torch.tensor([funcol.get_rank()])).to_local()
        >>> funcol.simulate(rank, 2)
        [tensor([0, 1]), tensor([0, 1])]
    """

    def __init__(
        self,
        *,
        input_layouts: _Layouts | None = None,
        desired_input_layouts: _Layouts | None = None,
        input_kwarg_layouts: _Named | None = None,
        desired_input_kwarg_layouts: _Named | None = None,
        use_local_output: bool = False,
    ) -> None:
        self.input_layouts = self.desired_input_layouts = None
        if input_layouts is not None or desired_input_layouts is not None:
            pair = _paired("input_layouts", input_layouts, desired_input_layouts)
            self.input_layouts, self.desired_input_layouts = pair
        self.with_kwargs = input_kwarg_layouts is not None
        self.input_kwarg_layouts = given = _named(input_kwarg_layouts)
        self.desired_input_kwarg_layouts = desired = _named(desired_input_kwarg_layouts)
        if given.keys() != desired.keys():
            raise ShardingError(
                f"input_kwarg_layouts names {list(given)}, but desired_input_kwarg_layouts names "
                f"{list(desired)}. Give both the same keywords."
            )
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        before = functools.partial(self._before, device_mesh)
        module.register_forward_pre_hook(before, with_kwargs=True)
        return module

    def _before(self, mesh: DeviceMesh, module: nn.Module, args: Any, kwargs: Any) -> Any:
        local = self.use_local_output
        if self.input_layouts is not None and self.desired_input_layouts is not None:
            if len(args) != len(self.input_layouts):
                raise ShardingError(
                    f"{type(module).__name__} got {len(args)} positional input(s), but "
                    f"input_layouts has {len(self.input_layouts)}. Give one entry for each, with "
                    "None for those to leave alone, and input_kwarg_layouts for keywords."
                )
            cases = zip(args, self.input_layouts, self.desired_input_layouts, strict=True)
            args = tuple(_placed(x, mesh, given, desired, local) for x, given, desired in cases)
        named, wanted = self.input_kwarg_layouts, self.desired_input_kwarg_layouts
        return args, {
            name: _placed(value, mesh, named.get(name), wanted.get(name), local)
            for name, value in kwargs.items()
        }

    def __repr__(self) -> str:
        return f"PrepareModuleInput({_arguments(self)})"


@final
class PrepareModuleOutput(ParallelStyle):
    """Moves a module's outputs to where the next one needs them.

    Args:
        output_layouts: How each output lies if it is plain. None leaves an output alone.
        desired_output_layouts: Where each is moved to.
        use_local_output: Return local tensors. By default only replicated outputs are.

    Raises:
        ShardingError: A layout is not a placement, or the given and the desired ones do not pair
            up. When the module is called: it returns another number of outputs, or a layout is
            given for something other than a tensor.
    """

    def __init__(
        self,
        *,
        output_layouts: _Layouts,
        desired_output_layouts: _Layouts,
        use_local_output: bool | None = None,
    ) -> None:
        pair = _paired("output_layouts", output_layouts, desired_output_layouts)
        self.output_layouts, self.desired_output_layouts = pair
        targets = [desired or given for given, desired in zip(*pair, strict=True)]
        self._whole_are_local = use_local_output is None
        if use_local_output is None:
            use_local_output = all(p is None or p.is_replicate() for p in targets)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.register_forward_hook(functools.partial(self._after, device_mesh))
        return module

    def _after(self, mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
        several = isinstance(output, (tuple, list))
        outputs = output if several else (output,)
        if len(outputs) != len(self.output_layouts):
            raise ShardingError(
                f"{type(module).__name__} returned {len(outputs)} output(s), but output_layouts "
                f"has {len(self.output_layouts)}. Give one entry for each, with None for those to "
                "leave alone."
            )
        cases = zip(outputs, self.output_layouts, self.desired_output_layouts, strict=True)
        placed = [
            _placed(x, mesh, given, to, self._is_local(to or given)) for x, given, to in cases
        ]
        if not several:
            return placed[0]
        return type(output)(*placed) if hasattr(output, "_fields") else type(output)(placed)

    def _is_local(self, target: Placement | None) -> bool:
        is_whole = target is not None and target.is_replicate()
        return self.use_local_output or (self._whole_are_local and is_whole)

    def __repr__(self) -> str:
        return f"PrepareModuleOutput({_arguments(self)})"


@final
class PrepareModuleInputOutput(ParallelStyle):
    """Moves both a module's inputs and its outputs.

    It takes the arguments of `PrepareModuleInput` and the arguments of `PrepareModuleOutput`, and
    raises their errors. The one name that both have is told apart:

    Args:
        use_local_input: Pass local tensors to the module in place of DTensors.
        use_local_output: Return local tensors. By default only replicated outputs are.

    Attributes:
        prepare_module_input: The `PrepareModuleInput` that it applies.
        prepare_module_output: The `PrepareModuleOutput` that it applies.
    """

    def __init__(
        self,
        *,
        input_layouts: _Layouts | None = None,
        desired_input_layouts: _Layouts | None = None,
        input_kwarg_layouts: _Named | None = None,
        desired_input_kwarg_layouts: _Named | None = None,
        use_local_input: bool = False,
        output_layouts: _Layouts,
        desired_output_layouts: _Layouts,
        use_local_output: bool | None = None,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self.prepare_module_input._apply(module, device_mesh)
        return self.prepare_module_output._apply(module, device_mesh)

    def __repr__(self) -> str:
        inputs = _arguments(self.prepare_module_input).replace("local_output", "local_input")
        return f"PrepareModuleInputOutput({inputs}, {_arguments(self.prepare_module_output)})"


def _arguments(style: ParallelStyle) -> str:
    names = inspect.signature(type(style)).parameters
    return ", ".join(f"{name}={getattr(style, name)}" for name in names)


def _placed(
    value: Any, mesh: DeviceMesh, given: Placement | None, desired: Placement | None, local: bool
) -> Any:
    if given is None or value is None:
        return value
    if not isinstance(value, Tensor):
        raise ShardingError(
            f"The layout {given} is given for a {type(value).__name__}. Only a tensor can have "
            "one; give None for other values."
        )
    tensor = as_dtensor(value, mesh, given)
    return placed_along(tensor, mesh, desired or given, local) if local or desired else tensor


def _entries(argument: str, layouts: Any) -> tuple[Placement | None, ...]:
    entries = tuple(layouts) if isinstance(layouts, Sequence) else (layouts,)
    if layouts is None or not all(p is None or isinstance(p, Placement) for p in entries):
        raise ShardingError(
            f"{argument} is {layouts!r}. Give a placement of dtensor, such as Replicate() or "
            "Shard(1), or a tuple with a placement or None for each value."
        )
    return entries


def _paired(argument: str, given: Any, desired: Any) -> tuple[tuple[Placement | None, ...], ...]:
    given, desired = _entries(argument, given), _entries(f"desired_{argument}", desired)
    if len(given) != len(desired):
        raise ShardingError(
            f"{argument} has {len(given)} entries, but desired_{argument} has {len(desired)}. "
            "Give both the same length."
        )
    return given, desired


def _named(layouts: Any) -> dict[str, Placement | None]:
    if layouts is None:
        return {}
    if not isinstance(layouts, Mapping):
        raise ShardingError(f"Expected placements by keyword, but got {layouts!r}. Give a dict.")
    return dict(zip(layouts, _entries("A keyword's layout", list(layouts.values())), strict=True))
