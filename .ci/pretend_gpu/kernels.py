"""The operators that only CUDA has, or whose results differ there in shape or dtype."""

import torch

from pretend_gpu.runtime import register

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def install():
    kernels = {
        "set_": lambda tensor: tensor.set_(tensor.new_empty(0)),
        "record_stream": lambda tensor, stream: None,
        "native_dropout": _dropout,
        "histc": _histogram,
        "log_sigmoid_forward": _log_sigmoid,
        "log_sigmoid_backward": lambda grad, x, buffer: grad * torch.sigmoid(-x),
        "_softmax": _widening(aten._softmax.out),
        "_log_softmax": _widening(aten._log_softmax.out),
        "_softmax_backward_data": _narrowing(aten._softmax_backward_data.out, "grad_input"),
        "_log_softmax_backward_data": _narrowing(aten._log_softmax_backward_data.out, "out"),
        "_embedding_bag": _embedding_bag,
        "_embedding_bag_forward_only": _embedding_bag,
        "native_layer_norm": _layer_norm,
        "native_layer_norm_backward": _layer_norm_backward,
        "native_batch_norm": _batch_norm,
        "_native_batch_norm_legit": _batch_norm,
        "native_batch_norm_backward": _batch_norm_backward,
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward": _rms_norm_backward,
    }
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        kernels[name] = kernels[f"{name}.Tensor"] = lambda *_: False
    register("aten", kernels)


def _dropout(x, p, train):
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1:
        return torch.zeros_like(x), torch.zeros_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    scale = 1 / _wide(x).new_tensor(1 - p).item()
    return (_wide(x) * kept * scale).to(x.dtype), kept


def _histogram(x, *arguments):
    """CUDA's takes integers too."""
    values = x if x.is_floating_point() else x.double()
    return aten.histc.out(values, *arguments, out=values.new_empty(0)).to(x.dtype)


def _log_sigmoid(x):
    return aten.log_sigmoid_forward(x.cpu())[0].to(x.device), x.new_empty(0)


def _widening(softmax):
    def kernel(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return softmax(x, dim, False, out=x.new_empty(0))

    return kernel


def _narrowing(backward, result_name):
    def kernel(grad, output, dim, input_dtype):
        wide = backward(grad, output, dim, grad.dtype, **{result_name: grad.new_empty(0)})
        return wide.to(input_dtype) if input_dtype == torch.float16 else wide

    return kernel


def _wide(x):
    return x.float() if isinstance(x, torch.Tensor) and x.dtype in _HALVES else x


def _on_cpu(op, *arguments):
    """The results of the CPU's kernel, with half types widened, on the operands' device."""
    device = arguments[0].device
    if any(isinstance(x, torch.Tensor) and x.device != device for x in arguments):
        raise RuntimeError(f"Expected all tensors to be on the same device (in {op})")
    results = op(*(_wide(x).cpu() if isinstance(x, torch.Tensor) else x for x in arguments))
    return [x if x is None else x.to(device) for x in results]


def _in_dtypes_of(models, gradients):
    pairs = zip(gradients, models, strict=True)
    return tuple(x if x is None or model is None else x.to(model.dtype) for x, model in pairs)


def _embedding_bag(table, indices, offsets, *rest):
    """The bag of each index, and a size for each offset, come in every mode."""
    pooled, _, sizes, chosen = _on_cpu(aten._embedding_bag, table, indices, offsets, *rest)
    places = torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(offsets.contiguous(), places, right=True).to(sizes.dtype) - 1
    sizes = torch.cat([sizes, sizes.new_zeros(len(offsets) - len(sizes))])
    return pooled.to(table.dtype), bags, sizes, chosen if chosen.ndim == 2 else chosen.new_empty(0)


def _layer_norm(x, *rest):
    """The statistics of a half type are float32."""
    result, *statistics = _on_cpu(aten.native_layer_norm, x, *rest)
    return result.to(x.dtype), *statistics


def _layer_norm_backward(grad, x, shape, mean, scale, weight, bias, wanted):
    arguments = grad, x, shape, mean, scale, weight, bias, wanted
    return _in_dtypes_of((x, weight, bias), _on_cpu(aten.native_layer_norm_backward, *arguments))


def _batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    """They are here too, and in evaluation they are the running ones."""

    def kernel(x, weight, bias, mean, variance):
        arguments = x, weight, bias, mean, variance, training, momentum, eps
        return *aten.native_batch_norm(*arguments), mean, variance

    result, *saved, new_mean, new_variance = _on_cpu(kernel, x, weight, bias, mean, variance)
    if not training:
        saved = new_mean, (new_variance + eps).rsqrt()
    elif mean is not None:
        mean.data.copy_(new_mean)
        variance.data.copy_(new_variance)
    return result.to(x.dtype), *saved


def _batch_norm_backward(grad, x, weight, *rest):
    gradients = _on_cpu(aten.native_batch_norm_backward, grad, x, weight, *rest)
    return _in_dtypes_of((x, weight, weight), gradients)


def _rms_norm(x, shape, weight, eps):
    wide, dims = _wide(x), list(range(-len(shape), 0))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (wide.square().mean(dims, keepdim=True) + eps).rsqrt()
    result = wide * scale if weight is None else wide * scale * weight
    return result.to(x.dtype).contiguous(), scale.contiguous()


def _rms_norm_backward(grad, x, shape, scale, weight, wanted):
    normed, grad, dims = _wide(x) * scale, _wide(grad), list(range(-len(shape), 0))
    inner = grad if weight is None else grad * weight
    of_input = (inner - normed * (inner * normed).mean(dims, keepdim=True)) * scale
    of_weight = (grad * normed).reshape(-1, *shape).sum(0)
    return (
        of_input.to(x.dtype).contiguous() if wanted[0] else None,
        of_weight.to(weight.dtype) if wanted[1] and weight is not None else None,
    )
