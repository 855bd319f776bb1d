"""Groups that span hosts: first told apart by `FUNCOL_HOST`, then in network namespaces."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from unittest import mock

import across_hosts
import pytest
import torch
from resident_ranks import TIME_LIMIT
from unsupervised_ranks import start, why_no_mounts

import funcol


def assert_shared_by_host(hosts, results):
    digests, inodes = zip(*results, strict=True)
    assert len(set(digests)) == 1
    for host, own in zip(hosts, inodes, strict=True):
        assert len(own) == (hosts.count(host) > 1)
        if own:
            assert [theirs == own for theirs in inodes] == [other == host for other in hosts]


def check(group):
    yield across_hosts.check_everything(group, 15)


@pytest.mark.parametrize(
    ("hosts", "group"),
    [
        pytest.param("ab", (0, 1), marks=pytest.mark.exhaustive),
        pytest.param("abaa", (0, 1, 2, 3), marks=pytest.mark.exhaustive),
        ("abcab", (4, 0, 2, 1, 3)),
    ],
)
def test_values_and_call_checks_in_any_layout(hosts, group):
    with start(hosts, check, group) as job:
        assert_shared_by_host(hosts, job.hear_all())


def be_refused(what, warning):
    refusal = mock.patch(what, side_effect=OSError("refused"))
    with refusal, pytest.warns(funcol.CollectiveWarning, match=warning):
        total = funcol.all_reduce(torch.tensor(1), "sum", range(3)).item()
    with pytest.raises(funcol.CollectiveMismatchError):
        funcol.all_reduce(torch.ones(1 + funcol.get_rank()), "sum", range(3))
    yield total


@pytest.mark.parametrize(
    ("what", "warning"),
    [("socket.create_connection", "cannot all connect"), ("os.posix_fallocate", "no shared mem")],
)
def test_all_hosts_fall_back_together_with_a_warning(what, warning):
    with start("aba", be_refused, what, warning) as job:
        assert job.hear_all() == [3, 3, 3]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=TIME_LIMIT)


@pytest.fixture
def namespaces():
    """Two network namespaces, 192.0.2.1 and 192.0.2.2, joined only to each other by `wire`."""
    if not shutil.which("ip"):
        pytest.skip("needs ip, from iproute2")
    if reason := why_no_mounts():
        pytest.skip(reason)
    first, second = names = [f"funcol-{secrets.token_hex(4)}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                ip("-n", name, "link", "set", interface, "up")
        stack.callback(end_processes_in, names)
        yield names


def end_processes_in(namespaces):
    # torchrun puts each rank in a session of its own, so ending torchrun does not end them.
    for name in namespaces:
        for pid in subprocess.check_output(["ip", "netns", "pids", name]).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


def test_two_namespaces_of_two_ranks_under_torchrun(namespaces, tmp_path):
    # The namespaces reach no name server, and PyTorch's store looks up every address.
    (tmp_path / "hosts").write_text(
        "127.0.0.1 localhost\n"
        + "".join(f"{prefix}192.0.2.{n} host{n}\n" for n in (1, 2) for prefix in ("", "::ffff:"))
    )
    mounts = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && mount --bind "$0" /etc/hosts'
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    nodes = []
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        for node, name in enumerate(namespaces):
            command = ["ip", "netns", "exec", name, "unshare", "--mount"]
            command += ["sh", "-c", f'{mounts} && exec "$@"', tmp_path / "hosts"]
            command += [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += ["--nproc-per-node=2", f"--node-rank={node}", "--master-addr=192.0.2.1"]
            command += ["--master-port=29500", across_hosts.__file__, tmp_path]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            nodes.append(stack.enter_context(process))
            stack.callback(process.kill)
        codes = [process.wait(2 * TIME_LIMIT) for process in nodes]
    assert codes == [0, 0], (tmp_path / "log").read_text()

    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert len({rank["name"] for rank in ranks}) == 1
    for results in zip(*(rank["groups"] for rank in ranks), strict=True):
        assert_shared_by_host("aabb", results)
    for rank in ranks:
        # A host sends the message once for its two ranks, and none of it through its loopback.
        assert 1 <= rank["messages"]["wire"] < 1.4
        assert rank["messages"]["lo"] < 0.05
