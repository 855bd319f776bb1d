"""The style that splits a mixture's experts."""

from collections.abc import Mapping
from typing import final

from torch import nn

from dtensor._api.replicas import make_alike, plain_tensors
from dtensor._errors import ShardingError
from dtensor._layout.checks import check_fit
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import root_dims, root_of
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._tensor import DTensor
from dtensor.parallel._experts.forward import ExpertForward
from dtensor.parallel._experts.grid import Along, laid, position_in
from dtensor.parallel._experts.stacks import guess_hidden_splits, stacks_of
from dtensor.parallel._tensor.style import ParallelStyle, shard_parameters


@final
class ExpertParallel(ParallelStyle):
    """Each rank holds some of a mixture's experts, or some of each expert's hidden features.

    It shards the module that holds the stacked weights, such as `mlp.experts` in Transformers.
    Replicated tokens take one all-reduce. Tokens that are split along the experts' mesh dimension
    travel to their experts and back, and none is dropped. The result lies as the tokens do.

    Args:
        experts: The mesh dimension that splits the experts, evenly or not. True is the mesh given
            to `parallelize_module`, and a name is a dimension of the mesh that it was cut from. By
            default it is the given mesh, unless `hidden` takes that.
        hidden: The mesh dimension that splits the hidden features, in the same terms.
        hidden_splits: How those lie in each stacked parameter that has them, by its name. By
            default that is read off the shapes. It changes the cost, and never the result.
        input_layouts: How plain tokens lie along the experts' mesh dimension: replicated by
            default, or `Shard(0)` if each rank passes its own.

    Raises:
        ShardingError: An argument is of another kind, or nothing is to be split.

    Example:
        Three experts on two ranks:

        >>> import torch, dtensor, funcol
        >>> from dtensor.parallel import ExpertParallel, parallelize_module
        >>> class Experts(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.weight = torch.nn.Parameter(torch.arange(3.0).view(3, 1, 1))
        ...     def forward(self, x, ids, weights):
        ...         return torch.einsum("tkoi,ti,tk->to", self.weight[ids], x, weights)
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     experts = parallelize_module(Experts(), mesh, ExpertParallel())
        ...     result = experts(torch.ones(1, 1), torch.tensor([[1, 2]]), torch.ones(1, 2))
        ...     return len(experts.weight.to_local()), result.item()
        >>> funcol.simulate(rank, 2)
        [(2, 3.0), (1, 3.0)]
    """

    def __init__(
        self,
        *,
        experts: bool | str | None = None,
        hidden: bool | str = False,
        hidden_splits: Mapping[str, Shard] | None = None,
        input_layouts: Placement | None = None,
    ) -> None:
        if not (isinstance(experts, bool | str | None) and isinstance(hidden, bool | str)):
            raise ShardingError(
                f"ExpertParallel got experts={experts!r} and hidden={hidden!r}. Give each True, "
                "False or the name of a mesh dimension."
            )
        if hidden is False and (experts is False or hidden_splits is not None):
            raise ShardingError(
                "ExpertParallel got experts=False or hidden_splits, but no mesh dimension for the "
                "hidden features. Pass hidden=True, or a dimension's name."
            )
        if not isinstance(hidden_splits, Mapping | None) or not all(
            isinstance(split, Shard) for split in (hidden_splits or {}).values()
        ):
            raise ShardingError(
                f"hidden_splits is {hidden_splits!r}. Give a Shard for each parameter's name, as "
                "in {'down_proj': Shard(2)}."
            )
        if input_layouts not in (None, REPLICATE, Shard(0)):
            raise ShardingError(
                f"input_layouts is {input_layouts!r}. Give Replicate() or Shard(0)."
            )
        self.experts, self.hidden, self.input_layouts = experts, hidden, input_layouts
        self.hidden_splits = None if hidden_splits is None else dict(hidden_splits)

    @property
    def _names_its_dims(self) -> bool:
        return self.experts is not True and (self.hidden is not False or bool(self.experts))

    def _meshes(self, given: DeviceMesh) -> tuple[DeviceMesh | None, DeviceMesh | None]:
        """Those of the experts and of the hidden features."""
        experts, hidden = (_dimension(given, each) for each in (self.experts, self.hidden))
        if self.experts is None and given.ndim == 1 and given != hidden:
            experts = given
        if experts == hidden:
            raise ShardingError(
                f"{self} splits the experts and their hidden features along one mesh dimension. "
                "Name two, as in experts='ep', hidden='tp'."
            )
        if experts is None and self.input_layouts == Shard(0):
            raise ShardingError(
                f"{self} splits no experts for a rank's own tokens to travel to. Name a mesh "
                "dimension as experts=, or pass the tokens as a DTensor."
            )
        return experts, hidden

    def _layouts(self, module: nn.Module, given: DeviceMesh) -> dict[str, Layout]:
        """Those of the stacks, all on one mesh."""
        (experts, hidden), stacks = self._meshes(given), stacks_of(module)
        splits = self.hidden_splits
        if splits is None:
            splits = {} if hidden is None else guess_hidden_splits(module, stacks)
        for name, split in splits.items():
            if name not in stacks or split.dim not in _inner_dims(stacks[name].ndim):
                raise ShardingError(
                    f"hidden_splits has {name!r}: {split!r}. Name one of {list(stacks)}, and a "
                    "dimension after that of the experts."
                )
            check_fit([split], None, stacks[name].shape, stacks[name].dtype)
        found = {}
        for name, stack in stacks.items():
            placements: Along = {} if experts is None else {root_dims(experts)[0]: Shard(0)}
            if hidden is not None:
                placements[root_dims(hidden)[0]] = (
                    splits[name].along(splits[name].dim % stack.ndim)
                    if name in splits
                    else REPLICATE
                )
            found[name] = laid(root_of(given), placements, stack.shape, stack.dtype)
        return found

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        self._layouts(module, device_mesh)
        if any(isinstance(p, DTensor) and p._data_mesh is not None for p in module.parameters()):
            raise ShardingError("fully_shard has taken it. Call parallelize_module first.")

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        layouts = self._layouts(module, device_mesh)
        mesh = next(iter(layouts.values())).mesh
        source = position_in(mesh, device_mesh, self.src_data_rank)
        shard_parameters(module, mesh, {name: x.placements for name, x in layouts.items()}, source)
        if mesh != device_mesh:
            make_alike(plain_tensors(module), mesh, source)
        is_apart = self.input_layouts == Shard(0)
        meshes = self._meshes(device_mesh)
        module.forward = ExpertForward(module, *meshes, tuple(layouts), is_apart).forward
        return module

    def __repr__(self) -> str:
        usual = {"experts": None, "hidden": False, "hidden_splits": None, "input_layouts": None}
        given = (f"{n}={getattr(self, n)!r}" for n, v in usual.items() if getattr(self, n) is not v)
        return f"ExpertParallel({', '.join(given)})"


def _inner_dims(ndim: int) -> set[int]:
    return {*range(1, ndim), *range(1 - ndim, 0)}


def _dimension(given: DeviceMesh, choice: bool | str | None) -> DeviceMesh | None:
    if not isinstance(choice, str):
        if choice and given.ndim != 1:
            raise ShardingError(f"True stands for a 1-D mesh, but this is {given}. Give a name.")
        return given if choice else None
    if choice not in (names := root_of(given).mesh_dim_names or ()):
        raise ShardingError(
            f"{root_of(given)} has no dimension {choice!r}. "
            + (f"Name one of {names}" if names else "Give the mesh mesh_dim_names")
            + ", or pass True for the mesh that parallelize_module is given."
        )
    return root_of(given)[choice]
