"""From the arguments of Transformers' `from_pretrained` to a meta model and its files."""

import contextlib
import copy
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, final

import torch

from dtensor._errors import ShardingError
from dtensor.checkpoint import _sources
from dtensor.checkpoint._errors import MissingFileError
from dtensor.checkpoint._lazy import Lazy
from dtensor.checkpoint._transformers import declared_ties
from dtensor.huggingface._libraries import require

_PIECE = 2**18  # Elements.
_OF_THE_HUB = "cache_dir force_download local_files_only proxies revision subfolder token"
_OF_A_REVISION = "cache_dir local_files_only revision token"
_OF_THE_CODE = "trust_remote_code code_revision"
_OF_THE_MODEL = "attn_implementation experts_implementation"
_WITHOUT_EFFECT = "low_cpu_mem_usage use_safetensors weights_only"
_REFUSED = {
    **dict.fromkeys(
        ("device_map", "max_memory", "offload_folder", "offload_buffers"),
        "The mesh says where the weights lie.",
    ),
    **dict.fromkeys(("tp_size", "device_mesh", "distributed_config"), "Pass mesh= in its place."),
    **dict.fromkeys(("use_kernels", "kernel_config"), "The Hub's kernels know nothing of shards."),
    **dict.fromkeys(
        ("quantization_config", "gguf_file", "state_dict", "key_mapping", "adapter_kwargs"),
        "Load the model with Transformers, and then call parallelize_module or fully_shard.",
    ),
}


def _taken(options: dict[str, Any], names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names.split() if name in options}


@final
class Request:
    def __init__(self, name: str | os.PathLike[str], options: dict[str, Any]) -> None:
        self._transformers, self.name = require("transformers"), os.fspath(name)
        for option, instead in _REFUSED.items():
            if options.pop(option, None) not in (None, False):
                raise ShardingError(f"from_pretrained takes no {option}. {instead}")
        _taken(options, _WITHOUT_EFFECT)
        self._hub, self._code = _taken(options, _OF_THE_HUB), _taken(options, _OF_THE_CODE)
        self._kernels = _taken(options, _OF_THE_MODEL)
        self._dtype = next(filter(None, _taken(options, "dtype torch_dtype").values()), "auto")
        self._config, self._variant = options.pop("config", None), options.pop("variant", None)
        self._generation = options.pop("generation_config", None)
        self._others = options  # Settings of the configuration, or arguments of the model's class.

    def fetch(self) -> _sources.Source:
        """The file of the weights, or their index with its files beside it."""
        stem = ".".join(filter(None, ("model", self._variant, "safetensors")))
        index = ".".join(filter(None, ("model.safetensors.index", self._variant, "json")))
        for name in (stem, index):
            with contextlib.suppress(OSError):
                listing = self._file(name)
                break
        else:
            raise MissingFileError(
                f"{self.name!r} has no {stem}, and no index of such files. For weights in another "
                "format, load them with Transformers once, and call save_pretrained."
            )
        if os.path.isdir(self.name):
            return _sources.opened(listing)
        return _sources.opened(listing, self._file)

    def configuration(self) -> Any:
        transformers, hub = self._transformers, self._hub
        # All files then come from one commit, and those in the cache need no request.
        given = {name: hub[name] for name in _OF_A_REVISION.split() if name in hub}
        if hasattr(transformers.utils, "resolve_revision"):  # 5.17 lacks it.
            hub["revision"] = transformers.utils.resolve_revision(self.name, **given)
        if isinstance(self._config, transformers.PreTrainedConfig):
            return copy.deepcopy(self._config)
        try:
            config, self._others = transformers.AutoConfig.from_pretrained(
                self._config or self.name,
                return_unused_kwargs=True,
                **self._hub | self._code | self._others,
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise MissingFileError(
                f"{self.name!r} is no model that Transformers knows. Give a name on the Hub, or a "
                f"folder with a config.json. ({reason})"
            ) from error
        _taken(self._others, f"{_OF_THE_HUB} {_OF_THE_CODE} name_or_path _from_auto _commit_hash")
        return config

    def empty_model(self, config: Any, stored: Sequence[torch.dtype], auto_class: Any) -> Any:
        """On the meta device, in the dtypes that Transformers would load it in."""
        dtype = self._dtype
        if dtype == "auto":
            wide = (dtype for dtype in stored if dtype.is_floating_point and dtype.itemsize > 1)
            dtype = config.dtype or next(wide, torch.float32)
        dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ShardingError(f"dtype is {dtype!r}. Give a floating-point dtype, or 'auto'.")
        config.name_or_path = self.name
        kind = auto_class or self._usual_class(config)
        options = self._kernels | self._others | {"dtype": dtype}
        with torch.device("meta"):
            if hasattr(kind, "from_config"):
                model = kind.from_config(config, **self._code | options)
            else:
                model = kind._from_config(config, **options)
        for pattern, wide_dtype in model._get_dtype_plan(dtype).items():
            for name, tensor in model.state_dict(keep_vars=True).items():
                if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                    tensor.data = tensor.data.to(wide_dtype)
        if model.can_generate():
            self._set_generation(model)
        return model.eval()

    def _usual_class(self, config: Any) -> Any:
        """The class that the weights were saved from."""
        transformers = self._transformers
        if self._code.get("trust_remote_code"):
            for name in reversed(getattr(config, "auto_map", ())):
                if name.startswith("AutoModel"):
                    return getattr(transformers, name)
        saved = (getattr(transformers, name, None) for name in config.architectures or ())
        return next(filter(None, saved), transformers.AutoModelForCausalLM)

    def _set_generation(self, model: Any) -> None:
        kind = self._transformers.GenerationConfig
        if self._generation is not None:
            model.generation_config = copy.deepcopy(self._generation)
            return
        try:
            model.generation_config = kind.from_pretrained(self.name, **self._hub)
        except OSError:  # Older models keep those settings in their configuration.
            with contextlib.suppress(OSError):
                older = {"config_file_name": _sources.CONFIG, "_from_model_config": True}
                model.generation_config = kind.from_pretrained(self.name, **self._hub | older)

    def _file(self, name: str) -> Path:
        found = self._transformers.utils.cached_file(self.name, name, **self._hub)
        if found is None:
            raise FileNotFoundError(name)
        return Path(found)


def untie_what_differs(model: Any, stored: Mapping[str, Lazy]) -> None:
    """As Transformers does where the files have two weights that the configuration ties."""
    for name, source in declared_ties(model).items():
        if name in stored and source in stored and _differ(stored[name], stored[source]):
            path, _, attribute = name.rpartition(".")
            own = torch.nn.Parameter(torch.empty_like(model.get_parameter(name)))
            setattr(model.get_submodule(path), attribute, own)
            del model.all_tied_weights_keys[name]


def _differ(one: Lazy, other: Lazy) -> bool:
    """It reads a few rows at a time, and stops at the first that differ."""
    if one.shape != other.shape or not one.shape:
        return False  # Loading has an error for that.
    rows, *rest = map(range, one.shape)
    count = max(1, _PIECE // max(1, math.prod(one.shape[1:])))
    regions = ((rows[at : at + count], *rest) for at in rows[::count])
    pairs = ((one.read(region).float(), other.read(region).float()) for region in regions)
    return any(not torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)
