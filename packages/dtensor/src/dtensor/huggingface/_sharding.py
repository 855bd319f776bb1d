"""Sharding a model along all the dimensions of a mesh, in the order that they need."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from dtensor._api.replicas import make_alike, plain_tensors
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.placement import Shard
from dtensor.huggingface._meshes import MESH, parts_of
from dtensor.huggingface._plans import blocks_of, experts_of, plan_for, with_experts
from dtensor.huggingface._saving import save_pretrained
from dtensor.huggingface._serving import prepare_to_serve
from dtensor.parallel import MixedPrecisionPolicy, fully_shard, parallelize_module

PIPELINE = "_shardwise_pipeline"
"""The attribute of a model in stages that has its `Pipeline`."""


def parallelize(
    model: Any,
    mesh: Any,
    *,
    plan: Mapping[str, Any] | str | None = None,
    example_inputs: Mapping[str, Any] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    microbatches: int | None = None,
) -> Any:
    """Shard a Transformers model in place as `from_pretrained` does, and return it.

    It is for a model that has no files yet, or one on the meta device that `debug.explain` is to
    run. All ranks get the first rank's values.

    Args:
        model: Not yet sharded.
        mesh: As for `from_pretrained`.
        plan: As for `from_pretrained`.
        example_inputs: As for `from_pretrained`.
        mp_policy: As for `from_pretrained`.
        microbatches: As for `from_pretrained`.

    Raises:
        ShardingError: The mesh or the plan cannot shard the model.
    """
    mesh = as_mesh(mesh)
    parts, root, pipeline = parts_of(mesh), model, None
    policy = mp_policy or MixedPrecisionPolicy()
    vars(model)[MESH] = mesh
    if parts.stages is not None:
        from dtensor.huggingface._pipeline.pipeline import Pipeline  # Other meshes need none of it.

        make_alike(plain_tensors(model), parts.stages, 0)
        dtype = None if parts.data is None else policy.param_dtype
        pipeline = vars(model)[PIPELINE] = Pipeline(model, mesh, microbatches, dtype)
        parts, root = parts_of(pipeline.mesh), pipeline.stage
    styles = {}
    if parts.tensor is not None:
        styles = plan_for(model, parts.tensor.size(), plan, example_inputs)
    if parts.experts is not None:
        styles = with_experts(styles, experts_of(model, example_inputs), parts.experts)
    if styles:
        parallelize_module(model, parts.tensor or parts.experts, styles)
    if parts.tensor is not None and pipeline is None:
        prepare_to_serve(model, parts.tensor)
    if parts.data is not None:
        ranks = parts.data.shape[-1] * (1 if parts.tensor is None else parts.tensor.size())
        choose = functools.partial(_placement_of, ranks)
        for unit in (*blocks_of(model), root):
            fully_shard(unit, mesh=parts.data, shard_placement_fn=choose, mp_policy=policy)
    if pipeline is not None:
        pipeline.install()
    model.save_pretrained = functools.partial(save_pretrained, model, mesh.ranks)
    return model


def _placement_of(ranks: int, parameter: nn.Parameter) -> Shard | None:
    """Split by its first dimension, a stack of few experts would leave some ranks nothing."""
    is_stack = parameter.ndim == 3 and parameter.shape[1] > parameter.shape[0]
    return Shard(1) if is_stack and parameter.shape[0] % ranks else None


def found_in(model: nn.Module, attribute: str) -> Any:
    """The `MESH` or the `PIPELINE` of a model, or of the one that it wraps."""
    return next(
        (vars(each)[attribute] for each in model.modules() if attribute in vars(each)), None
    )
