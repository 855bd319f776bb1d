"""`from_pretrained`: build on the meta device, shard, and read each rank's part."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import funcol
from dtensor._api.replicas import share_generators
from dtensor._errors import CaptureWarning
from dtensor._layout.launch import is_launched
from dtensor._layout.mesh_sources import as_mesh, default_mesh
from dtensor.checkpoint import _meta
from dtensor.checkpoint._errors import listed
from dtensor.checkpoint._model_loading import load_files
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._tensors import allocated
from dtensor.huggingface._building import Request, untie_what_differs
from dtensor.huggingface._meshes import Parts, parts_of
from dtensor.huggingface._sharding import parallelize
from dtensor.parallel import MixedPrecisionPolicy


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh: Any = None,
    *,
    auto_class: Any = None,
    plan: Mapping[str, Any] | str | None = None,
    example_inputs: Mapping[str, Any] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    microbatches: int | None = None,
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
            and "dp" for `fully_shard`; or "dp_replicate" and "dp_shard", for hybrid sharding. "cp"
            is for the tokens of a sequence, "ep" for a mixture's experts, and "pp" for the stages
            of a pipeline. By default all ranks share each layer, on GPUs if there are any. With no
            job, nothing is sharded.
        auto_class: Such as `AutoModelForSequenceClassification`, or a model's own class. By default
            the class that the weights were saved from.
        plan: Styles by module name, or Transformers' names of them; "auto" for the model's own
            `tp_plan`. By default it is inferred. `tp_plan=` means the same.
        example_inputs: The keyword arguments of a call, to infer the plan with. Models of tokens,
            and most of images and speech, need none.
        mp_policy: For `fully_shard`.
        microbatches: How many a pipeline divides a batch into. By default the most, up to four for
            each stage, that give all ranks equally many rows.
        capture: Run each decoding step, in `generate` or in a loop of your own, as
            `dtensor.capture` does. Prompts and training stay eager. For a model that cannot be
            captured, or a mesh with more than "tp", a `CaptureWarning` says why.
        **options: Those of Transformers' `from_pretrained`, such as `dtype`, `revision`,
            `attn_implementation`, `ignore_mismatched_sizes` or a setting of the configuration.

    Raises:
        ImportError: Transformers is missing or too old.
        CheckpointError: On every rank, if the model is unknown or its files are missing or damaged.
        ShardingError: The mesh or the plan cannot shard the model, there are more stages than
            blocks, or an option is one that places or quantizes weights.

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
    parts = Parts() if mesh is None else parts_of(mesh)
    ranks = mesh and mesh.ranks
    team = Team(ranks)
    with team.together(f"load {request.name}"):
        config, files = request.configuration(), request.fetch()
    model = request.empty_model(config, [x.dtype for x in files.tensors.values()], auto_class)
    untie_what_differs(model, files.tensors)

    if any(parts):
        how: Any = {"plan": plan, "example_inputs": example_inputs, "mp_policy": mp_policy}
        parallelize(model, mesh, microbatches=microbatches, **how)
    missing, unexpected = load_files(
        model, files.listing, team, strict=False, skips_misfits=skips_misfits
    )
    if mesh is not None:
        share_generators(mesh)
    if missing:
        _initialize(model, missing)
        if team.rank == 0:
            message = f"{request.name} has no {listed(missing)} to load, so train what is new."
            warnings.warn(message, stacklevel=2)
    if mesh is not None and not any(parts):
        model.to(mesh.device_type)
    if capture and (parts.data or parts.stages):
        cause = "fully_shard gathers at each call" if parts.data else "it runs a pipeline"
        message = f"{type(model).__name__} decodes eagerly: {cause}."
        warnings.warn(f"{message} Use a mesh for 'tp' alone.", CaptureWarning, stacklevel=2)
    elif capture:
        from dtensor.huggingface._trial import capture_decoding  # It imports Transformers.

        capture_decoding(model, example_inputs)
    report = {"missing_keys": set(missing), "unexpected_keys": set(unexpected)}
    return (model, report) if reports else model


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
