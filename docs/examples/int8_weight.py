"""Int8 weights with one scale a row. Call `quantize_linears(model)`, then use it as before."""

import torch

from subclass_core import WrapperTensor

aten = torch.ops.aten


class Int8(WrapperTensor, fallback="unwrap"):
    codes: torch.Tensor
    scale: torch.Tensor  # Broadcasts against the codes.
    partial: bool = False  # A slice shares its scales with elements outside it.

    def unwrap(self):
        return self.codes * self.scale

    def rewrap(self, tensor):
        if self.partial:  # The scales must stay, so a write saturates at its row's range.
            return Int8(encode(tensor, self.scale), self.scale, True, dtype=self.dtype)
        return quantize(tensor, [dim for dim, size in enumerate(self.scale.shape) if size == 1])


def encode(tensor, scale):
    return (tensor.float() / scale).round().clamp(-127, 127).to(torch.int8)


def quantize(tensor, dims=(-1,)):
    scale = (tensor.abs().amax(dims, keepdim=True) / 127).clamp_min(torch.finfo(tensor.dtype).tiny)
    return Int8(encode(tensor, scale), scale, dtype=tensor.dtype)


@Int8.implements(aten.t, aten.transpose.int, aten.permute, aten.view.default, aten.expand)
@Int8.implements(aten.unsqueeze, aten.squeeze, aten.select.int, aten.slice.Tensor, aten.split)
def view(op, weight, *args, **kwargs):
    def wrap(codes, scale):
        scale = scale[tuple(slice(None if stride else 1) for stride in scale.stride())]
        partial = weight.partial or codes.numel() != weight.numel()
        return Int8(codes, scale, partial, dtype=weight.dtype)

    views = [op(t, *args, **kwargs) for t in (weight.codes, weight.scale.expand(weight.shape))]
    return wrap(*views) if torch.is_tensor(views[0]) else list(map(wrap, *views))


@Int8.implements(aten.copy_.default)
def copy(op, target, source, non_blocking=False):
    value = source.unwrap() if isinstance(source, Int8) else source
    if not isinstance(target, Int8):
        return op(target, value)
    new = target.rewrap(value.to(target.device, target.dtype).expand(target.shape))
    return op(target.codes, new.codes), op(target.scale, new.scale)


def quantize_linears(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(quantize(layer.weight.detach()), requires_grad=False)
    return model
