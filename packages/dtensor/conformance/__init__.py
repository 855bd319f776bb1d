"""Every operator of PyTorch's `op_db` on DTensors, against plain tensors.

See docs/conformance.md. Run `python -m conformance --help` in packages/dtensor.
"""

import sys
from pathlib import Path

# Both sweeps take their modules `command_line` and `devices` from there.
__path__.append(str(Path(__file__).parents[2] / "subclass_core" / "conformance"))
# The tests' oracle cuts a rank's part with none of the package's code.
sys.path.append(str(Path(__file__).parent.parent / "tests"))
