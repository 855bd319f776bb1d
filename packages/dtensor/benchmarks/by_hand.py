"""The benchmarks' model on plain tensors, with its all-reduces written out.

It does the arithmetic and the collectives of tensor parallelism and nothing else, so its time shows
what a machine allows with PyTorch's kernels.
"""

import blocks
import torch
import torch.distributed as dist

import funcol

SPLIT_DIMS = {"q": 0, "k": 0, "v": 0, "gate": 0, "up": 0, "o": 1, "down": 1}


def summed(terms):
    return funcol.wait_tensor(funcol.all_reduce(terms, "sum", dist.group.WORLD))


def sum_output(layer, args, output):
    output.data = summed(output.detach())  # Each term has the gradient of the sum.


def sum_gradient(norm, args, output):
    output.register_hook(summed)


def build(rotary):
    model = blocks.build(rotary)
    for block in model.blocks:
        for name, dim in SPLIT_DIMS.items():
            layer = getattr(block, name)
            part = layer.weight.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()]
            layer.weight = torch.nn.Parameter(part.clone(memory_format=torch.contiguous_format))
        for layer in (block.o, block.down):
            layer.register_forward_hook(sum_output)
        for norm in (block.attention_norm, block.mlp_norm):
            norm.register_forward_hook(sum_gradient)
    return model


def whole_gradient(name, parameter):
    dim = SPLIT_DIMS.get(name.split(".")[-2])
    if dim is None:
        return parameter.grad
    return funcol.wait_tensor(funcol.all_gather_tensor(parameter.grad, dim, dist.group.WORLD))
