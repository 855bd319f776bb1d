"""The check that a group's kernel must pass before its first use.

Some machines report peer access that does not work, as behind a wrongly set IOMMU.
"""

from typing import Any

import torch
from torch import Tensor

from funcol import _calls
from funcol._calls import Call, Operand
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError
from funcol._transports.arithmetic import evaluate
from funcol._transports.gpu.device import KernelError
from funcol._transports.gpu.kernel import KernelTransport

_SECONDS_TO_WAIT = 20.0
# Enough float32 elements for two shots and for every block, and not a multiple of a vector.
_LONG = 70_001


def try_kernel(meeting: Rendezvous, kernel: KernelTransport, device: torch.device) -> None:
    """Raise on every member, unless the kernel gives all of them the results of plain PyTorch."""
    size = len(meeting.ranks)
    by_rank = [_cases(rank, size) for rank in range(size)]
    by_case = [zip(*case, strict=True) for case in zip(*by_rank, strict=True)]
    expected = [evaluate(calls, inputs)[meeting.rank] for calls, inputs in by_case]
    # Copying waits for the GPU, so the ranks come to the kernel together and with idle GPUs.
    cases = [(call, tensor.to(device)) for call, tensor in by_rank[meeting.rank]]
    meeting.exchange(None)
    timeout, kernel.timeout = kernel.timeout, _SECONDS_TO_WAIT
    try:
        results = [kernel.run(call, tensor) for call, tensor in cases]
        kernel.synchronize()
        problem = "its trial did not finish" if kernel.watch.error() else ""
        for (call, _), result, wanted in zip(cases, results, expected, strict=True):
            if not problem and not torch.equal(result.cpu(), wanted):
                problem = f"its trial of {call} gave a wrong result"
    except CollectiveError:
        problem = "its trial did not finish"
    except OSError as error:
        problem = f"in its trial, {error}"
    kernel.timeout = timeout
    meeting.raise_any(meeting.exchange(problem), KernelError)


def _cases(rank: int, size: int) -> list[tuple[Call, Tensor]]:
    requests: list[tuple[Any, ...]] = [
        ((7,), _calls.all_reduce, "sum"),
        ((_LONG,), _calls.all_reduce, "sum"),
        ((3, 1001), _calls.all_gather, 1, None),
        ((1001 * size,), _calls.reduce_scatter, "sum", 0, None),
        ((size, 1001), _calls.all_to_all, None, None),
        ((_LONG,), _calls.broadcast, size - 1),
    ]
    cases = []
    for index, (shape, describe, *arguments) in enumerate(requests):
        # Whole numbers, so that no order of summation rounds; and none from the user's generator.
        values = torch.arange(torch.Size(shape).numel(), device="cpu") * (rank + 2) + 31 * index
        tensor = (values % 1009).view(shape).float()
        cases.append((describe(Operand(tensor.dtype, shape, rank, size), *arguments), tensor))
    return cases
