"""What a unit adds to the modules inside it."""

import contextlib
import copy
from typing import TYPE_CHECKING, Any, final

from torch import nn
from torch.compiler import is_dynamo_compiling

import funcol
from dtensor._api.modules import shard_assigned_state
from dtensor._api.parameters import Slot
from dtensor._layout.launch import has_job
from dtensor._layout.meshes import root_of
from dtensor._torch import forward_pre_hooks
from dtensor._torch.dynamo import in_compiler
from subclass_core import skip_dynamo

if TYPE_CHECKING:
    from dtensor.parallel._fsdp.unit import Unit

MANAGED = "_is_in_shard_unit"
"""The attribute that marks a module as part of a unit."""

IGNORED = "_ignored_by_shard_unit"
"""That of such a module which names the parameters that its unit leaves alone."""

LENT = "_lent_by_shard_unit"
"""That of one whose parameters are never gathered: the mesh along which they are experts."""


def adopt(layer: nn.Module, unit: "Unit") -> None:
    """Make `layer`, which is part of no unit, a part of `unit`."""
    vars(layer)[MANAGED] = True
    vars(layer).setdefault(IGNORED, ())
    for name, buffer in layer.named_buffers(recurse=False):
        if buffer.device.type not in ("meta", unit.data.device_type):
            setattr(layer, name, buffer.to(unit.data.device_type))
    has_all_ranks = has_job() and root_of(unit.data).size() == funcol.get_world_size()
    if hasattr(type(layer), "generate") and unit.data.size() > 1 and has_all_ranks:
        vars(layer)["_is_fsdp_managed_module"] = _OutsideCompiler()


def equip(unit: "Unit") -> None:
    """Prepare the layers that have parameters of `unit`."""
    slots_of: dict[nn.Module, list[Slot]] = {}
    for slot in unit.slots:
        slots_of.setdefault(slot[0], []).append(slot)
    for layer in slots_of:
        _equip(layer, unit, [s for inner in layer.modules() for s in slots_of.get(inner, ())])


def _equip(layer: nn.Module, unit: "Unit", slots: list[Slot]) -> None:
    """`slots` are those of the unit in `layer` and below it."""
    shard_assigned_state(layer)
    if layer in unit.modules:
        return
    for hooks in hooks_of(layer):
        if hooks.unit in (unit, None):
            hooks.unit, hooks.slots = unit, slots
            return
    hooks = LayerHooks(unit, slots)
    layer.register_forward_pre_hook(hooks.before, prepend=True, with_kwargs=True)
    layer.register_forward_hook(hooks.after, always_call=True)


def hooks_of(layer: nn.Module) -> list["LayerHooks"]:
    owners = (getattr(hook, "__self__", None) for hook in forward_pre_hooks(layer))
    return [owner for owner in owners if isinstance(owner, LayerHooks)]


@final
class _OutsideCompiler:
    """True, for Transformers: its `generate` then goes on until all ranks have stopped.

    Dynamo reads the same attribute, and would drop its guards on the module.
    """

    def __bool__(self) -> bool:
        return not in_compiler()


@final
class LayerHooks:
    """They gather the parameters of a layer that is called from outside its unit, all at once."""

    def __init__(self, unit: "Unit | None", slots: list[Slot]) -> None:
        self.unit, self.slots = unit, slots
        self.open: list[contextlib.ExitStack] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "LayerHooks":
        """The copy of a layer alone is part of no unit, and does not bring the model along."""
        memo[id(self)] = twin = LayerHooks(None, [])
        if self.unit is not None and any(id(module) in memo for module in self.unit.modules):
            twin.unit, twin.slots = copy.deepcopy((self.unit, self.slots), memo)
        return twin

    @skip_dynamo
    def before(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or self.unit is None:
            return
        self.open.append(stack := contextlib.ExitStack())
        if self.unit.running:
            self.unit.note_layer_call()
        elif not self.unit.display.is_gathered(self.slots[0]):
            stack.enter_context(self.unit.alone(self, (args, kwargs)))

    @skip_dynamo
    def after(self, layer: nn.Module, args: Any, output: Any) -> None:
        if not is_dynamo_compiling() and self.open and self.unit is not None:
            self.open.pop().close()
            self.unit.note_layer_output(output)
