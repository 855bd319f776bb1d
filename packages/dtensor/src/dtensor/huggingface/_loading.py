"""`from_pretrained`: build on the meta device, shard, and read each rank's part."""

import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any

import funcol
from dtensor._api.replicas import share_generators
from dtensor._errors import CaptureWarning, ShardingError
from dtensor._layout.launch import is_launched
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.mesh_sources import as_mesh, default_mesh
from dtensor.checkpoint import _meta, _sources
from dtensor.checkpoint._errors import listed
from dtensor.checkpoint._model_loading import load_files
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._tensors import allocated
from dtensor.huggingface._building import Request, untie_what_differs
from dtensor.huggingface._plans import blocks_of, plan_for
from dtensor.huggingface._saving import save_pretrained
from dtensor.huggingface._serving import prepare_to_serve
from dtensor.parallel import MixedPrecisionPolicy, fully_shard, parallelize_module

# In the order that `fully_shard` wants: what it replicates along, and then what it shards along.
DATA_DIMS = ("dp_replicate", "dp", "dp_shard", "fsdp")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh: Any = None,
    *,
    auto_class: Any = None,
    plan: Mapping[str, Any] | str | None = None,
    example_inputs: Mapping[str, Any] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    capture: bool = False,
    **options: Any,
) -> Any:
    """Load a Transformers model straight into shards. No rank ever holds more than its part.

    The model is in evaluation mode, with its settings for generation. Weights that the files lack,
    such as a new head's, are initialized as Transformers does. Its `save_pretrained` writes a
    folder that Transformers opens. All ranks of the mesh make both calls.

    Args:
        name_or_folder: A name on the Hub, or a folder, with safetensors weights.
        mesh: Its dimension "tp", or its only one if that has no name, is for tensor parallelism,
            and "dp" for `fully_shard`; or "dp_replicate" and "dp_shard", for hybrid sharding. By
            default all ranks share each layer, on GPUs if there are any. With no job, nothing is
            sharded.
        auto_class: Such as `AutoModelForSequenceClassification`, or a model's own class. By default
            the class that the weights were saved from.
        plan: Styles by module name, or Transformers' names of them; "auto" for the model's own
            `tp_plan`. By default it is inferred. `tp_plan=` means the same.
        example_inputs: The keyword arguments of a call, to infer the plan with. Models of tokens,
            and most of images and speech, need none.
        mp_policy: For `fully_shard`.
        capture: Run each decoding step, in `generate` or in a loop of your own, as
            `dtensor.capture` does. Prompts and training stay eager. For a model that cannot be
            captured, or a mesh with "dp", a `CaptureWarning` says why.
        **options: Those of Transformers' `from_pretrained`, such as `dtype`, `revision`,
            `attn_implementation`, `ignore_mismatched_sizes` or a setting of the configuration.

    Raises:
        ImportError: Transformers is missing or too old.
        CheckpointError: On every rank, if the model is unknown or its files are missing or damaged.
        ShardingError: The mesh or the plan cannot shard the model, or an option is one that places
            or quantizes weights.

    Example:
        >>> import funcol, torch, transformers
        >>> from dtensor.huggingface import from_pretrained
        >>> sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        >>> config = transformers.GPT2Config(vocab_size=8, **sizes)
        >>> transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
        >>> def rank():
        ...     return from_pretrained("tiny").transformer.h[0].mlp.c_fc.weight.to_local().shape
        >>> funcol.simulate(rank, 2)
        [torch.Size([16, 32]), torch.Size([16, 32])]
    """
    plan = options.pop("tp_plan", plan)
    skips_misfits = options.pop("ignore_mismatched_sizes", False)
    reports = options.pop("output_loading_info", False)
    request = Request(name_or_folder, options)
    if mesh is not None or funcol.is_initialized() or is_launched():
        mesh = default_mesh() if mesh is None else as_mesh(mesh)
    tensor_mesh, data_mesh = (None, None) if mesh is None else _parts_of(mesh)
    ranks = mesh and mesh.ranks
    team = Team(ranks)
    with team.together(f"load {request.name}"):
        config, weights = request.configuration(), request.fetch()
        stored = _sources.find(weights, None).tensors
    model = request.empty_model(config, [x.dtype for x in stored.values()], auto_class)
    untie_what_differs(model, stored)

    if tensor_mesh is not None:
        styles = plan_for(model, tensor_mesh.size(), plan, example_inputs)
        prepare_to_serve(parallelize_module(model, tensor_mesh, styles), tensor_mesh)
    if data_mesh is not None:
        for unit in (*blocks_of(model), model):
            fully_shard(unit, mesh=data_mesh, mp_policy=mp_policy or MixedPrecisionPolicy())
    missing, unexpected = load_files(
        model, weights, team, strict=False, skips_misfits=skips_misfits
    )
    if mesh is not None:
        share_generators(mesh)
    if missing:
        _initialize(model, missing)
        if team.rank == 0:
            message = f"{request.name} has no {listed(missing)} to load, so train what is new."
            warnings.warn(message, stacklevel=2)
    if tensor_mesh or data_mesh:
        model.save_pretrained = functools.partial(save_pretrained, model, ranks)
    elif mesh is not None:
        model.to(mesh.device_type)
    if capture and data_mesh is not None:
        message = f"{type(model).__name__} decodes eagerly: fully_shard gathers at each call."
        warnings.warn(f"{message} Use a mesh for 'tp' alone.", CaptureWarning, stacklevel=2)
    elif capture:
        from dtensor.huggingface._trial import capture_decoding  # It imports Transformers.

        capture_decoding(model, example_inputs)
    report = {"missing_keys": set(missing), "unexpected_keys": set(unexpected)}
    return (model, report) if reports else model


def _parts_of(mesh: DeviceMesh) -> tuple[DeviceMesh | None, DeviceMesh | None]:
    """The meshes of tensor parallelism and of `fully_shard`, where they have several ranks."""
    if mesh.get_coordinate() is None:
        raise ShardingError(f"This rank is not in {mesh}. Load the model on its ranks only.")
    if mesh.ndim == 1 and mesh.mesh_dim_names is None:
        return mesh if mesh.size() > 1 else None, None
    names = [name for name in mesh.mesh_dim_names or () if mesh.size(name) > 1]
    data = [name for name in DATA_DIMS if name in names]
    shards = [name for name in data if name != DATA_DIMS[0]]
    if not mesh.mesh_dim_names or set(names) - {"tp", *data} or len(shards) != bool(data):
        raise ShardingError(
            f"{mesh} does not say how to shard a model. Name its dimensions 'dp' and 'tp'; or "
            "'dp_replicate' and 'dp_shard' in the place of 'dp'."
        )
    return mesh["tp"] if "tp" in names else None, mesh[data] if data else None


def _initialize(model: Any, missing: list[str]) -> None:
    """Transformers' initializers pass over the tensors that have this mark."""
    tensors, device = model.state_dict(keep_vars=True), _meta.device_of(model)
    lost = {id(tensors[name]): tensors[name] for name in missing}
    for tensor in (*model.parameters(), *model.buffers()):
        tensor._is_hf_initialized = id(tensor) not in lost
    _meta.materialize(model, [(x, allocated(x, device=device).zero_()) for x in lost.values()])
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()
