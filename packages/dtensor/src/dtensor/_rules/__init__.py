"""The sharding rules of PyTorch's operators, one module a family. Importing one registers it."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
