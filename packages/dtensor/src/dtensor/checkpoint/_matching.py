"""Matching a state dict with a checkpoint. Nothing of the caller's changes until all of it fits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, final

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtensor._errors import CheckpointError
from dtensor.checkpoint import _meta
from dtensor.checkpoint._casts import require_room
from dtensor.checkpoint._errors import listed
from dtensor.checkpoint._filling import Filling, reads_from
from dtensor.checkpoint._lazy import Held
from dtensor.checkpoint._quantized import require_scales_kept
from dtensor.checkpoint._torch import EXTRA_STATE_KEY, pytree, uncompiled

if TYPE_CHECKING:
    from dtensor.checkpoint._reader import Checkpoint

# Optimizers keep these as plain numbers, also for a parameter that has their shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")
_OPTIONAL = {"initial_lr", "param_names"}
_FLAT = (".d", ".prev_flat_grad")


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


@final
class Match:
    """What a load will do: run `filling`, and then call `updates` in order."""

    def __init__(self, checkpoint: Checkpoint, state_dict: MutableMapping[str, Any]) -> None:
        self._saved = checkpoint
        self._dtypes: dict[str, torch.dtype] = {}
        self.filling = Filling()
        self.updates: list[Callable[[], Any]] = []
        for key, value in state_dict.items():
            self._put(state_dict, key, self._fit(str(key), value, whole=False))
        self._require_scales_kept()

    def _require_scales_kept(self) -> None:
        """Keys may be left out, but not the scales of a quantized tensor that is converted."""
        quantized = {
            name: saved.dtype
            for name, dtype in self._dtypes.items()
            if (saved := self._saved.tensor(name)) is not None
            if saved.itemsize == 1 and saved.dtype != dtype
        }
        unused = self._saved.entries.keys() - self._dtypes.keys()
        require_scales_kept(quantized, unused, self._saved.listing)

    def _fit(self, name: str, value: Any, whole: bool) -> Any:
        """What will stand in place of `value`. With `whole`, it also gains the keys it lacks."""
        whole = whole or name.endswith(f".{EXTRA_STATE_KEY}")
        if isinstance(value, Tensor):
            return self._tensor(name, value)
        if isinstance(value, torch.Generator):
            self.updates.append(partial(value.set_state, self._tensor(name, value.get_state())))
        elif is_stateful(value):
            owner = uncompiled(value)
            self.updates.append(partial(owner.load_state_dict, self._state_of(name, owner)))
        elif name in self._saved.entries:
            return self._built(name) if whole else self._pickled(name, value)
        elif isinstance(value, Mapping):
            return self._mapping(name, value, whole)
        elif isinstance(value, list | tuple) and name in self._saved.children:
            length = len(self._saved.children[name]) if whole or not value else len(value)
            items = enumerate(value[:length])
            fitted = [self._fit(f"{name}.{index}", item, whole) for index, item in items]
            fitted += [self._built(f"{name}.{index}") for index in range(len(value), length)]
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(fitted)
            self.updates.append(partial(value.__setitem__, slice(None), fitted))
        else:
            return self._built(name)
        return value

    def _pickled(self, name: str, value: Any) -> Any:
        """The format pickles a tuple whole, but the caller's tensors in it are still filled."""
        own = {p: x for p, x in pytree.tree_leaves_with_path(value) if isinstance(x, Tensor)}

        def fitted(path: Any, saved: Any) -> Any:
            if path not in own:
                return saved
            tensor = self._target(name + pytree.keystr(path), own[path], saved)
            require_room(saved, tensor.dtype, name, self._saved.listing)
            self.filling.add(tensor, partial(reads_from, [Held(tensor, saved.to(tensor.dtype))]))
            return tensor

        return pytree.tree_map_with_path(fitted, self._built(name)) if own else self._built(name)

    def _state_of(self, name: str, owner: Any) -> Any:
        if isinstance(owner, Optimizer):
            parameters = [p for group in owner.param_groups for p in group["params"]]
            self.updates.append(partial(_require_memory, name, parameters))
            return self._optimizer(name, owner.state_dict(), parameters)
        if isinstance(owner, nn.Module):
            return self._module(name, owner)
        state = owner.state_dict()
        # Some objects hand out their own dict, and expect another back.
        return self._fit(name, copy(state) if isinstance(state, Mapping) else state, whole=True)

    def _module(self, name: str, model: nn.Module) -> Any:
        state, fresh = model.state_dict(), _meta.rebuilt_buffers(model)
        if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            # The detached tensors in `state` would pin those that are about to be swapped.
            state, device = model.state_dict(keep_vars=True), _meta.device_of(model)
            lost = {id(t): t for t in state.values() if isinstance(t, Tensor) and t.is_meta}
            made = {key: self.filling.new(tensor, device=device) for key, tensor in lost.items()}
            state.update({key: made[id(t)] for key, t in state.items() if id(t) in made})
            fresh += [(lost[key], made[key].detach()) for key in lost]
            # First, since an optimizer moves its state to where its parameters are.
            self.updates.insert(0, partial(_meta.materialize, model, fresh))
        state = self._fit(name, state, whole=False)
        if extra := [f"{name}.{k}" for k in self._saved.children.get(name, ()) if k not in state]:
            raise CheckpointError(
                f"{self._saved.listing} has {listed(extra)}, which the model lacks. Build the "
                "model that was saved, or pass model.state_dict() to load only its own tensors."
            )
        return state

    def _mapping(self, name: str, value: Mapping[Any, Any], whole: bool) -> Any:
        target = value if isinstance(value, MutableMapping) else dict(value)
        if _is_bare_optimizer_state(value):
            self.updates.append(partial(target.update, self._optimizer(name, value, None)))
            return target
        saved, known = self._saved.children.get(name, {}), {str(key) for key in value}
        numbered = all(isinstance(key, int) for key in value)
        # Such a dict is data, not a set of fields, so what the checkpoint lacks is dropped.
        is_replaced = whole and name in self._saved.children and (numbered or not saved)
        for key, item in value.items():
            if is_replaced and str(key) not in saved:
                self.updates.append(partial(target.pop, key))
            else:
                self._put(target, key, self._fit(f"{name}.{key}", item, whole))
        for key in saved if whole or not value else ():
            if key not in known:
                self._put(
                    target, self._saved.key(name, key, numbered), self._built(f"{name}.{key}")
                )
        return target

    def _optimizer(
        self, name: str, current: Mapping[str, Any], parameters: list[Tensor] | None
    ) -> dict[str, Any]:
        """The state is modelled on the checkpoint, because a fresh optimizer has none."""
        groups = self._built(f"{name}.param_groups")
        counts, saved_counts = (
            [len(g["params"]) for g in gs] for gs in (current["param_groups"], groups)
        )
        if counts != saved_counts:
            raise CheckpointError(
                f"{self._saved.listing} has {name!r} with groups of {saved_counts} parameters, "
                f"but the optimizer has {counts}. Build it as the one that was saved."
            )
        self._require_same_kind(name, current["param_groups"], groups)
        # `get_state_dict` names the parameters, and `state_dict` numbers them in the same order.
        keys = [key for group in current["param_groups"] for key in group["params"]]
        saved_keys = [key for group in groups for key in group["params"]]
        if set(keys) == set(saved_keys):
            saved_keys = keys
        state: dict[Any, Any] = {}
        for index, (key, saved_key) in enumerate(zip(keys, saved_keys, strict=True)):
            for field in self._saved.children.get(f"{name}.state.{saved_key}", ()):
                path = f"{name}.state.{saved_key}.{field}"
                old = current["state"].get(key, {}).get(field)
                parameter = None if parameters is None or field in _COUNTERS else parameters[index]
                state.setdefault(key, {})[field] = self._moment(path, old, parameter)
        pairs = zip(current["param_groups"], groups, strict=True)
        merged = [old | new | {"params": old["params"]} for old, new in pairs]
        others = {k: v for k, v in current.items() if k not in ("state", "param_groups")}
        fitted = {key: self._fit(f"{name}.{key}", item, whole=True) for key, item in others.items()}
        return {"state": state, "param_groups": merged, **fitted}

    def _require_same_kind(self, name: str, ours: list[Any], saved: list[Any]) -> None:
        # A scheduler or a newer PyTorch adds settings, but only on one side.
        own, other = ({key for group in groups for key in group} for groups in (ours, saved))
        if own - other - _OPTIONAL and other - own - _OPTIONAL:
            raise CheckpointError(
                f"{self._saved.listing} has {name!r} with {listed(sorted(other - own))}, which "
                "belong to another kind of optimizer. Build the one that was saved."
            )

    def _moment(self, name: str, old: Any, parameter: Tensor | None) -> Any:
        saved = self._saved.tensor(name)
        if saved is not None and isinstance(old, Tensor):
            return self._tensor(name, old)
        if saved is None or parameter is None:
            return self._built(name)
        sizes = zip(saved.shape, parameter.shape, strict=False)
        # Adafactor keeps means over a dimension, and L-BFGS vectors for all parameters at once.
        is_other = saved.ndim != parameter.ndim or all(a in (1, b) for a, b in sizes)
        if saved.shape != parameter.shape and (is_other or name.endswith(_FLAT)):
            return self._built(name)
        # The optimizer will convert it once more.
        final = parameter.dtype if parameter.is_floating_point() else None
        return self._tensor(name, self.filling.new(parameter, saved.dtype), final)

    def _tensor(self, name: str, tensor: Tensor, final: torch.dtype | None = None) -> Tensor:
        tensor = self._target(name, tensor, self._saved.tensor(self._present(name)))
        self._dtypes[name] = tensor.dtype
        self.filling.add(tensor, partial(self._saved.reads, name), final)
        return tensor

    def _target(self, name: str, tensor: Tensor, saved: Any) -> Tensor:
        if not isinstance(saved, Tensor) or saved.shape != tensor.shape:
            found = f"of shape {list(saved.shape)}" if isinstance(saved, Tensor) else "no tensor"
            raise CheckpointError(
                f"{name!r} has the shape {list(tensor.shape)}, but in {self._saved.listing} it "
                f"is {found}. Build the model and the optimizer as they were when saved."
            )
        return self.filling.new(tensor) if tensor.is_meta else tensor

    def _built(self, name: str) -> Any:
        """The saved value, for which the caller has no model. Its tensors are plain."""
        if name in self._saved.entries or name not in self._saved.children:
            saved = self._saved.tensor(self._present(name))
            return self._saved.value(name) if saved is None else self._tensor(name, saved)
        keys = self._saved.children[name]
        if keys and all(isinstance(key, int) for key in keys):
            return [self._built(f"{name}.{index}") for index in sorted(keys)]
        return {self._saved.key(name, key): self._built(f"{name}.{key}") for key in keys}

    def _present(self, name: str) -> str:
        if name not in self._saved.entries:
            raise CheckpointError(
                f"{self._saved.listing} has no {name!r}. It has {listed(list(self._saved.entries))}"
                ". Load with the keys that were saved."
            )
        return name

    def _put(self, target: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        self.updates.append(partial(target.__setitem__, key, value))


def _require_memory(name: str, parameters: list[Tensor]) -> None:
    if any(parameter.is_meta for parameter in parameters):
        raise CheckpointError(
            f"{name!r} has parameters on the meta device, where its state would be lost. Load the "
            "model in the same call, or load it first and then build the optimizer."
        )


def _is_bare_optimizer_state(value: Mapping[Any, Any]) -> bool:
    return set(value) == {"state", "param_groups"} and isinstance(value["state"], Mapping)
