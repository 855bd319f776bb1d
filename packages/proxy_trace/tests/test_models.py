"""Forward and backward of whole models, in each mode, against the eager gradients.

With SHARDWISE_PRETRAINED=1, distilgpt2 has its published size and weights, and the ResNet-18 its
full width.
"""

import itertools
import os

import pytest
import torch
import transformers
from torch.func import functional_call

from proxy_trace import make_fx

PRETRAINED = os.environ.get("SHARDWISE_PRETRAINED") == "1"


def resnet18():
    widths = [64, 128, 256, 512] if PRETRAINED else [4, 8, 16, 32]
    config = transformers.ResNetConfig(
        layer_type="basic",
        depths=[2, 2, 2, 2],
        embedding_size=widths[0],
        hidden_sizes=widths,
        num_labels=10,
    )

    def batch(size):
        return {"pixel_values": torch.randn(size, 3, 64, 64), "labels": torch.randint(10, (size,))}

    return transformers.ResNetForImageClassification(config), batch


def distilgpt2():
    if PRETRAINED:
        model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    else:
        sizes = {"vocab_size": 50, "n_positions": 20, "n_embd": 16, "n_layer": 2, "n_head": 4}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)

    def batch(size):
        ids = torch.randint(model.config.vocab_size, (size, 7))
        mask = torch.arange(7) < torch.randint(3, 7, (size, 1))
        labels = ids.masked_fill(~mask, -100)
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    return model, batch


def built_on(device, build):
    model, batch = build()
    if device == "cuda" and build is resnet18:
        # cuDNN's float32 kernels round to TF32 and do not repeat their sums. Symbolic mode also
        # records PyTorch's own batch norm in place of cuDNN's.
        model.double()

    def batch_there(size):
        inputs = batch(size).items()
        return {k: x.to(device, model.dtype if x.is_floating_point() else None) for k, x in inputs}

    return model.to(device), batch_there


def state_of(model, noise=0.0):
    weights = {
        name: torch.nn.Parameter(weight.detach() + noise * torch.randn_like(weight))
        for name, weight in model.named_parameters()
    }
    return weights, {name: buffer.clone() for name, buffer in model.named_buffers()}


every_model_and_mode = pytest.mark.parametrize(
    ("build", "mode"),
    [
        *itertools.product([resnet18, distilgpt2], ["real", "fake"]),
        (distilgpt2, "symbolic"),
        pytest.param(resnet18, "symbolic", marks=pytest.mark.exhaustive),
    ],
)


@every_model_and_mode
def test_a_training_step_replays_to_the_eager_gradients(build, mode, device):
    model, batch = built_on(device, build)
    model.train()  # With dropout, and with batch statistics that are written to the buffers.

    def step(weights, buffers, inputs):
        loss = functional_call(model, (weights, buffers), kwargs=inputs).loss
        return loss, torch.autograd.grad(loss, list(weights.values()))

    # Given real tensors, Transformers asks whether the mask hides anything. A replay checks that.
    guard_reads = mode == "real" and build is distilgpt2
    trace = make_fx(step, tracing_mode=mode, _error_on_data_dependent_ops=not guard_reads)
    module = trace(*state_of(model), batch(5))
    for size in (5, 3, 6) if mode == "symbolic" else (5,):
        inputs, outcomes = batch(size), []
        for run in (module, step):
            torch.manual_seed(size)
            weights, buffers = state_of(model, noise=0.01)
            outcomes.append((run(weights, buffers, inputs), buffers))
        torch.testing.assert_close(*outcomes)


@every_model_and_mode
def test_a_model_that_the_function_closes_over(build, mode, device):
    model, batch = built_on(device, build)
    model.eval()

    def step(inputs):
        output = model(**{name: x for name, x in inputs.items() if name != "attention_mask"})
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    module = make_fx(step, tracing_mode=mode)(batch(5))
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(0.9)
    inputs = batch(2 if mode == "symbolic" else 5)
    torch.testing.assert_close(module(inputs), step(inputs))
