"""The modules that pickled models of versions 0.1.0 and 0.2.0 name, and where their code is now."""

import importlib
import sys

_MOVED = {
    "_data": "_fsdp",
    **{
        f"_data.{name}": f"_fsdp.{name}"
        for name in ("layers", "module", "policies", "reducing", "unit")
    },
    **{
        f"_{name}": f"_tensor.{name}"
        for name in ("forward", "linear", "prepare", "sequence", "style")
    },
}

for _former, _present in _MOVED.items():
    sys.modules[f"dtensor.parallel.{_former}"] = importlib.import_module(
        f"dtensor.parallel.{_present}"
    )
