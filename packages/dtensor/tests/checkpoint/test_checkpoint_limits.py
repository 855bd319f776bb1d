"""Absurd files and full disks, in a process whose memory, time and file sizes have limits."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets limits as Linux does")

LIMITED = """
import json, os, re, resource, sys
from pathlib import Path
import torch, torch.distributed.checkpoint
import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor.checkpoint import CheckpointError, load, load_safetensors, save, save_safetensors

torch.set_num_threads(1)
os.chdir(sys.argv[1])

def refused(pattern, function, *args):
    try:
        function(*args)
    except CheckpointError as error:
        assert re.search(pattern, str(error)) and len(str(error)) < 1000, str(error)[:1000]
    else:
        raise AssertionError(pattern)

def on_a_full_disk(write):
    def model(value):
        layer = torch.nn.Module()
        # With the most room, only the first rank runs out of it.
        whole, mesh = torch.full((3, 4000), value), init_device_mesh("cpu", (2,))
        layer.register_buffer("x", distribute_tensor(whole, mesh, [Shard(0)]))
        return layer

    funcol.simulate(lambda: write(model(1.0)), 2)
    before = {name: Path("run", name).read_bytes() for name in os.listdir("run")}
    for room in (0, 600, 25_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        funcol.simulate(lambda: refused("save to run: there is no room", write, model(2.0)), 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert before == {name: Path("run", name).read_bytes() for name in os.listdir("run")}

on_a_full_disk(lambda model: save({"model": model}, "run"))
on_a_full_disk(lambda model: save_safetensors(model, "run"))

in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + 20,) * 2)
layer = torch.nn.Linear(1, 1, bias=False)

def with_header(shape, length=None, size=None):
    entry = b'{"weight":{"dtype":"F32","shape":[%b],"data_offsets":[0,4]}}' % shape
    start = (length or len(entry)).to_bytes(8, "little")
    Path("x.safetensors").write_bytes(start + entry + bytes(4))
    if size:
        os.truncate("x.safetensors", size)
    return load_safetensors, layer, "x.safetensors"

refused("300000 dimensions, and the limit is 64", *with_header(b"1," * 299_999 + b"1"))
refused("8000001 dimensions", *with_header(b"1," * 8_000_000 + b"1"))
refused("damaged", *with_header(b"4294967296,4294967296,4294967296"))
refused("damaged", *with_header(b"[" * 100_000))
refused("the limit is 16 MiB", *with_header(b"1,1", length=1 << 31, size=1 << 32))

def with_index(text, size=None):
    Path("x.json").write_text(text)
    os.truncate("x.json", size or len(text))
    return load_safetensors, layer, "x.json"

refused("the limit of 32 MiB", *with_index("{", size=1 << 36))
refused("is not JSON", *with_index("[" * 1_000_000))
refused("no weight_map", *with_index("[]"))
refused("is missing", *with_index(json.dumps({"weight_map": {n: str(n) for n in range(300_000)}})))

os.truncate("run/.metadata", 1 << 36)
refused("truncated or damaged", load, {}, "run")
"""


def test_full_disks_and_absurd_files_are_refused(tmp_path):
    command = [sys.executable, "-c", LIMITED, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
