"""What a simulated and a pretended rank share: each is a thread, with no process group."""

from typing import cast, final

import torch.distributed as dist

from funcol._backend import Backend
from funcol._world.groups import Group, World


class ThreadWorld(World):
    def agree_on_backend(self, group: Group, backend: Backend) -> None:
        """Do nothing: a simulation compares the back ends at each collective."""

    def process_group(self, group: Group) -> dist.ProcessGroup:
        return cast(dist.ProcessGroup, _SimulatedProcessGroup(group))

    def adopt(self, name: str) -> Group:
        raise ValueError(
            f"Simulated and pretended ranks have no process group named {name!r}. "
            "Pass a list of ranks or a mesh."
        )


@final
class _SimulatedProcessGroup:
    """What a mesh's `get_group` gives on such a rank. Only funcol's collectives take it."""

    def __init__(self, group: Group) -> None:
        self.group_name, self._group = group.name, group

    def rank(self) -> int:
        return self._group.rank

    def size(self) -> int:
        return self._group.size
