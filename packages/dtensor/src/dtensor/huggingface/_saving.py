"""`save_pretrained` for a sharded model, or for its adapters."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dtensor.checkpoint import save_safetensors
from dtensor.checkpoint._model_saving import at_writer
from dtensor.checkpoint._team import Team
from dtensor.huggingface._libraries import require

# With other values than these, Transformers must do the writing, and so needs the whole model.
_USUAL = {"state_dict": None, "variant": None, "push_to_hub": False, "save_original_format": True}


def has_adapters(model: nn.Module) -> bool:
    """Whether it is PEFT's wrapper, or a model whose own `add_adapter` has been called."""
    is_wrapper = any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)
    return is_wrapper or bool(getattr(model, "_hf_peft_config_loaded", False))


def save_pretrained(
    model: Any,
    ranks: Sequence[int] | None,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    **options: Any,
) -> None:
    """All `ranks` call, and the first one writes, whatever `is_main_process` says."""
    is_usual = all(options.get(name, usual) is usual for name, usual in _USUAL.items())
    if is_usual and not has_adapters(model):
        size = options.get("max_shard_size", "50GB")
        save_safetensors(model, save_directory, max_shard_size=size, process_group=ranks)
        return
    team, given = Team(ranks), options.pop("state_dict", None)
    state = dict(model.state_dict(keep_vars=True) if given is None else given)
    wanted = _of_adapters(model, state) if has_adapters(model) else list(state)
    team.confirm({name: state[name] for name in wanted})
    wholes = {}  # By identity, so that tied weights stay tied.
    meshes = team.gather({name: getattr(state[name], "device_mesh", None) for name in wanted})[0]
    with torch.no_grad():
        for name in {id(state[name]): name for name in wanted}.values():
            whole = at_writer(tensor := state[name], meshes[name], team.ranks[0])
            wholes[id(tensor)] = whole.cpu() if team.rank == 0 else None
    options["state_dict"] = {name: wholes[id(state[name])] for name in wanted}
    write = type(model).save_pretrained
    team.first(f"save to {save_directory}", lambda: write(model, save_directory, **options))


def _of_adapters(model: Any, state: Mapping[str, Any]) -> list[str]:
    """The names of the tensors that PEFT would save. It picks them from stand-ins."""
    select = require("peft").get_peft_model_state_dict
    numbered = {name: torch.empty(x.shape, device="meta") for name, x in state.items()}
    picked = [select(model, numbered, adapter) for adapter in model.peft_config]
    used = {id(tensor) for each in picked for tensor in each.values()}
    return [name for name, stand_in in numbered.items() if id(stand_in) in used]
