"""What a Transformers model says about its files. Any other module has none of these attributes."""

import copy
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from torch import nn

from dtensor._module_names import numberless

# Buffers that older versions saved, and that models now compute.
_OBSOLETE = r"\.(attn|attention|crossattention)\.(masked_)?bias$|\.inv_freq$|\.position_ids$"


def is_pretrained(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def declared_ties(model: nn.Module) -> dict[str, str]:
    """For each weight that files may leave out, the weight that it equals."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def name_in_model(model: nn.Module, names: Collection[str]) -> Callable[[str], str]:
    """A function from a name in a file to the one among `names`, or else to a name like those."""
    if not is_pretrained(model):
        return lambda name: name
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    pretrained: Any = model
    changes = [c for c in get_model_conversion_mapping(pretrained) if isinstance(c, WeightRenaming)]
    prefix = f"{pretrained.base_model_prefix}."
    patterns = {numberless(name) for name in names}

    def translate(name: str) -> str:
        renamed = name
        for change in changes:
            renamed = change.rename_source_key(renamed)[0]
        forms = [f for n in (renamed, name) for f in (n, prefix + n, n.removeprefix(prefix))]
        alike = (form for form in forms if numberless(form) in patterns)
        return next((form for form in forms if form in names), None) or next(alike, renamed)

    return translate


def is_dispensable(model: nn.Module, name: str) -> bool:
    """Whether a file may have this tensor although the model does not."""
    patterns = [_OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return is_pretrained(model) and any(re.search(pattern, name) for pattern in patterns)


def write_configuration(model: nn.Module, folder: Path) -> None:
    if not is_pretrained(model):
        return
    pretrained: Any = model
    config = copy.deepcopy(pretrained.config)
    own = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("dtensor."))
    config.architectures, config.dtype = [own.__name__], pretrained.dtype
    config.save_pretrained(folder)
    if pretrained.can_generate():
        pretrained.generation_config.save_pretrained(folder)
