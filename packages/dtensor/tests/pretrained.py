"""Tiny Transformers models in folders, and meshes by the names of their dimensions."""

import torch
import transformers
from oracle import device_type

import funcol
from dtensor import DTensor, Replicate, init_device_mesh
from dtensor.huggingface import distribute_batch

VOCABULARY = 131
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 50, **_COMMON}
_MIXTURE = _LLAMA | {"intermediate_size": 32, "head_dim": 4, "num_key_value_heads": 2}
_MIXTURE |= {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True, **_LLAMA}),
    "gpt2": ("GPT2LMHeadModel", {"num_attention_heads": 3, **_COMMON}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 4, "head_dim": 4, **_LLAMA}),
    "mixtral": ("MixtralForCausalLM", _MIXTURE),
    "gpt_oss": ("GptOssForCausalLM", {"sliding_window": 4, **_MIXTURE}),
    "mamba": ("MambaForCausalLM", {"state_size": 4, **_COMMON}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 3}
        | {"num_heads": 4, "decoder_start_token_id": 0},
    ),
    "vit": (
        "ViTForImageClassification",
        {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"intermediate_size": 24, "image_size": 32, "num_labels": 5},
    ),
}
MESHES = {"tp": {"tp": 2}, "dp": {"dp": 2}, "dp x tp": {"dp": 2, "tp": 2}}


def saved(root, kind, dtype=torch.float32, **options):
    """The folder of a model, which is written at the first call."""
    if not (folder := root / kind).exists():
        name, settings = MODELS[kind]
        model_class = getattr(transformers, name)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = model_class(model_class.config_class(**settings))
        model.to(dtype).save_pretrained(folder, **options)
    return folder


def plain(folder, kind=None, **options):
    """The model as Transformers loads it."""
    kind = kind or getattr(transformers, MODELS[folder.name][0])
    return kind.from_pretrained(folder, use_kernels=False, **options).to(device_type())


def samples(count):
    """Of several lengths, so that the replicas have different numbers of tokens."""
    rows = [
        [(7 * i + j * j) % (VOCABULARY - 3) + 3 for j in range(3 + i % 6)] for i in range(count)
    ]
    return [{"input_ids": row} for row in rows]


def padded(rows):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    tokens = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": labels}


def batch_at(step, rows=8, length=13):
    """Some rows end in padding, so the parts of a batch have different numbers of tokens."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    lengths = torch.randint(4, length + 3, (rows, 1), generator=generator)
    kept = torch.arange(length) < lengths
    batch = {"input_ids": tokens * kept, "attention_mask": kept.long()}
    batch["labels"] = tokens.masked_fill(~kept, -100)
    return {name: x.to(device_type()) for name, x in batch.items()}


def optimizer_for(model):
    # With a smaller epsilon, the rounding of a gradient that is zero would take a whole step.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=1e-3, eps=1e-4, fused=True)


def train(model, mesh, steps, optimizer=None):
    """The usual loop. It gives each step's loss and the norm of its gradients."""
    if optimizer is None:
        optimizer = optimizer_for(model)
        torch.manual_seed(5)
    history = []
    for step in steps:
        batch = batch_at(step) if mesh is None else distribute_batch(batch_at(step), mesh)
        loss = model.train()(**batch, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item()))
    return history


def mesh_of(sizes):
    return init_device_mesh(device_type(), tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def ranks_of(sizes):
    return torch.Size(sizes.values()).numel()


def whole(tensor):
    """Also on the ranks of a pipeline's other stages."""
    if not isinstance(tensor, DTensor):
        return tensor
    if "copies" in (tensor.device_mesh.mesh_dim_names or ()):
        everyone = init_device_mesh(device_type(), (funcol.get_world_size(),))
        tensor = tensor.detach().redistribute(everyone, [Replicate()])
    return tensor.full_tensor()


def weights_of(model):
    return {name: whole(x) for name, x in model.state_dict().items()}


def share_held(model):
    """The share of the parameters' elements that this rank has."""
    parts = [x.to_local() if isinstance(x, DTensor) else x for x in model.parameters()]
    return sum(part.numel() for part in parts) / sum(x.numel() for x in model.parameters())
