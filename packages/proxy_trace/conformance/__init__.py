"""Every operator of PyTorch's `op_db`, traced and then replayed on new values.

See docs/conformance.md. Run `python -m conformance --help` in packages/proxy_trace.
"""

import os
from pathlib import Path

# Both sweeps take their modules `command_line` and `devices` from there.
__path__.append(str(Path(__file__).parents[2] / "subclass_core" / "conformance"))
# Operators with no deterministic kernel say so on every call, from C++.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
