"""What a Transformers model says about its files. Any other module has none of these attributes."""

import copy
import re
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast, final

from torch import Tensor, nn

from dtensor._api.module_names import numberless
from dtensor._errors import CheckpointError
from dtensor.checkpoint._errors import listed
from dtensor.checkpoint._lazy import Held, Lazy
from dtensor.checkpoint._recording import Recording
from dtensor.checkpoint._sources import CONFIG

# Buffers that older versions saved, and that models now compute.
_OBSOLETE = r"\.(attn|attention|crossattention)\.(masked_)?bias$|\.inv_freq$|\.position_ids$"


def is_pretrained(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def declared_ties(model: nn.Module) -> dict[str, str]:
    """For each weight that files may leave out, the weight that it equals."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def unsaved(model: nn.Module) -> Collection[str]:
    """The constants that `save_pretrained` leaves out."""
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def optional(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `tensors` that `from_pretrained` initializes if a file lacks them."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name in unsaved(model) or any(re.search(pattern, name) for pattern in patterns)
    }


def is_dispensable(model: nn.Module, name: str) -> bool:
    """Whether a file may have this tensor although the model does not."""
    patterns = [_OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return is_pretrained(model) and any(re.search(pattern, name) for pattern in patterns)


@final
class Naming:
    """How the tensors of files become those of `model`, by the conversions of Transformers."""

    def __init__(self, model: nn.Module, tensors: Mapping[str, Tensor], stored: Collection[str]):
        self._names, self._patterns = tensors, {numberless(name) for name in tensors}
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        self._prefix, self._order = "", None
        if is_pretrained(model):
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter, dot_natural_key

            self._model = cast(Any, model)
            self._prefix, self._order = f"{self._model.base_model_prefix}.", dot_natural_key
            for change in get_model_conversion_mapping(self._model):
                is_converter = isinstance(change, WeightConverter)
                (self._converters if is_converter else self._renamings).append(change)
        # Some renamings depend on the names that they have seen, in this order.
        self._routes = {name: self._route(name) for name in sorted(stored, key=self._order)}
        is_changed = any(route != (name, None, None) for name, route in self._routes.items())
        if is_changed and all(name in tensors for name in stored):
            published = as_published(model, {name: Held(tensors[name]) for name in stored})
            if published.keys() != set(stored):  # The files hold the tensors as the model does.
                self._routes = {name: (name, None, None) for name in stored}

    def is_used(self, name: str) -> bool:
        return self._routes[name][0] in self._names

    def converted(self, stored: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """`stored` under the model's names. Those that it lacks get names like its own."""
        found: dict[str, Lazy] = {}
        groups: dict[str, list[str]] = {}
        for name, (target, converter, _) in self._routes.items():
            if name not in stored:
                continue
            if converter is not None and target in self._names:
                groups.setdefault(target, []).append(name)
            elif target not in found or name == target:  # The model's own spelling wins.
                found[target] = stored[name]
        for target, names in groups.items():
            converter, recording = copy.deepcopy(self._routes[names[0]][1]), Recording()
            for name in names:
                stand_in = partial(recording.stand_in, stored[name])
                converter.add_tensor(target, name, self._routes[name][2], stand_in)
            try:
                with recording:
                    made = converter.convert(target, model=self._model, config=self._model.config)
            except (ValueError, RuntimeError, LookupError) as error:
                raise CheckpointError(
                    f"Transformers' conversion cannot make {target!r} from {listed(names)}: "
                    f"{error}. Build the model with the saved configuration, and load weights that "
                    "are not quantized."
                ) from error
            # Early releases of Transformers 5 also return the errors that they have caught.
            for name, value in (made[0] if isinstance(made, tuple) else made).items():
                found[name] = recording.lazy(value[0] if isinstance(value, list) else value)
        return found

    def _route(self, name: str) -> tuple[str, Any, str | None]:
        """The name in the model, and the converter and its pattern if it takes one to get there."""
        renamed = name
        for renaming in self._renamings:
            renamed = renaming.rename_source_key(renamed)[0]
        ways: list[tuple[str, Any, str | None]] = [(renamed, None, None), (name, None, None)]
        for converter in self._converters:
            target, pattern = converter.rename_source_key(renamed)
            if pattern is not None:
                ways.insert(0, (target, converter, pattern))
                break
        prefix = self._prefix
        forms = [(f, c, p) for n, c, p in ways for f in (n, prefix + n, n.removeprefix(prefix))]
        exact = (form for form in forms if form[0] in self._names)
        alike = (form for form in forms if numberless(form[0]) in self._patterns)
        return next(exact, None) or next(alike, ways[0])


def as_published(model: nn.Module, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """The model's `tensors` with the names and shapes that `save_pretrained` gives them."""
    if not is_pretrained(model):
        return dict(tensors)
    from transformers.core_model_loading import revert_weight_conversion

    pretrained: Any = model
    recording = Recording()
    stand_ins = {name: recording.stand_in(lazy) for name, lazy in tensors.items()}
    with recording:
        published = revert_weight_conversion(pretrained, stand_ins)
    return {name: recording.lazy(tensor) for name, tensor in published.items()}


def write_configuration(model: nn.Module, folder: Path) -> list[str]:
    """The names of the files, of which no reader can do without the first."""
    if not is_pretrained(model):
        return []
    pretrained: Any = model
    config = copy.deepcopy(pretrained.config)
    config.architectures, config.dtype = [type(pretrained).__name__], pretrained.dtype
    # A model that was built from the configuration of float8 weights now holds their values.
    is_plain = all(p.is_floating_point() and p.itemsize > 1 for p in model.parameters())
    if is_plain and getattr(model, "hf_quantizer", None) is None:
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
    config.save_pretrained(folder)
    if not pretrained.can_generate():
        return [CONFIG]
    pretrained.generation_config.save_pretrained(folder)
    return [CONFIG, "generation_config.json"]
