"""Runs a script that starts ranks of its own."""

import os
import subprocess
import sys

from resident_ranks import TIME_LIMIT


def run_script(command, folder):
    """Return the output. Both launchers stop their ranks when they are terminated."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *command], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output = process.communicate(timeout=TIME_LIMIT)[0]
        finally:
            process.terminate()
    assert process.returncode == 0
    return output
