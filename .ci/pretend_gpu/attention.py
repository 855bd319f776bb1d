"""CUDA's three attention kernels: plain arithmetic, in their formats.

They refuse what those refuse, and their results have the same shapes, strides and devices.
"""

import math

import torch

from pretend_gpu.runtime import register

aten = torch.ops.aten


def install():
    kernels = {
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_efficient_attention": _efficient,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        "_scaled_dot_product_cudnn_attention": _cudnn,
        "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    }
    register("aten", kernels)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _laid_out_as(model, values):
    if model.shape != values.shape:
        return values.to(model.dtype).contiguous()
    return torch.empty_like(model).copy_(values)


class _Attention:
    """One call in float32. Its dropout follows from `seed` and each weight's place, as in CUDA."""

    def __init__(self, query, key, value, bias, dropout, is_causal, scale, seed=None):
        operands = query, key, value
        _require(all(x.stride(-1) == 1 for x in operands), "The last dimension must be contiguous")
        _require(query.numel() and key.numel(), "CUDA error: invalid configuration argument")
        _require(query.size(1) % key.size(1) == 0, "Key heads must divide the query's heads")
        self.repeats = query.size(1) // key.size(1)
        self.scale = query.size(-1) ** -0.5 if scale is None else scale
        self.query = query.float()
        self.key, self.value = (x.float().repeat_interleave(self.repeats, 1) for x in (key, value))
        scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            scores += bias
        if is_causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        self.scores, self.weights = scores, aten._safe_softmax(scores, -1)
        self.logsumexp = scores.logsumexp(-1).masked_fill(scores.isneginf().all(-1), 0)
        self.seed, self.kept = 0, 1
        if dropout:
            self.seed = int(torch.randint(2**62, (), device=query.device) if seed is None else seed)
            generator = torch.Generator(query.device).manual_seed(self.seed)
            self.kept = torch.empty_like(scores).bernoulli_(1 - dropout, generator=generator)
            self.kept /= 1 - dropout

    def result(self):
        return self.weights * self.kept @ self.value

    def gradients(self, grad, result, logsumexp):
        """Those of the query, the key, the value and the bias.

        As in CUDA they follow from the given result and sums, which may count further keys.
        """
        grad, sums = grad.float(), logsumexp.flatten(2)[..., : grad.size(2), None]
        weights = (self.scores - sums).exp()
        of_weights = grad @ self.value.mT * self.kept
        of_scores = weights * (of_weights - (grad * result).sum(-1, keepdim=True))
        repeated = of_scores.mT @ self.query * self.scale, (weights * self.kept).mT @ grad
        of_key, of_value = (x.unflatten(1, (-1, self.repeats)).sum(2) for x in repeated)
        return of_scores @ self.key * self.scale, of_key, of_value, of_scores


def _flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    _require(query.element_size() == 2, "FlashAttention only supports fp16 and bf16 data type")
    call = _Attention(query, key, value, None, dropout, is_causal, scale)
    state = torch.tensor([call.seed, 0], device=query.device).view(torch.uint64)
    lengths = None, None, query.size(2), key.size(2)
    unused = state.new_empty(()), query.new_empty(0)
    return _laid_out_as(query, call.result()), call.logsumexp, *lengths, state, *unused


def _flash_backward(grad, query, key, value, result, logsumexp, *rest, scale=None):
    _, _, queries, keys, dropout, is_causal, state, _ = rest
    _require((queries, keys) == (query.size(2), key.size(2)), "The lengths are not the operands'")
    _require(logsumexp.shape == query.shape[:3], "The logsumexp is not the query's")
    _require(state.device == query.device, "The generator's state must be on the device")
    seed = state.view(torch.int64)[0]
    call = _Attention(query, key, value, None, dropout, is_causal, scale, seed)
    return tuple(map(_laid_out_as, (query, key, value), call.gradients(grad, result, logsumexp)))


def _check_efficient(query, key, bias):
    _require(query.size(1) == key.size(1), "The query and the key must have the same heads")
    if bias is not None:
        _require(bias.shape == (*query.shape[:3], key.size(2)), "attn_bias: wrong shape")
        is_aligned = all(bias.stride(dim) % 8 == 0 or bias.size(dim) == 1 for dim in range(3))
        _require(is_aligned and bias.stride(3) == 1, "attn_bias is not correctly aligned")


def _tokens_first(values, dtype):
    return values.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _efficient(query, key, value, bias, wants_sums, dropout=0.0, is_causal=False, *, scale=None):
    _check_efficient(query, key, bias)
    call = _Attention(query, key, value, bias, dropout, is_causal, scale)
    padded = torch.nn.functional.pad(call.logsumexp, (0, -query.size(2) % 32))
    sums = padded if wants_sums else padded[..., :0].contiguous()
    # Outside a capture, these two are on the host.
    state = [torch.tensor(word, device="cpu") for word in (call.seed, 0)]
    return _tokens_first(call.result(), query.dtype), sums, *state


def _efficient_backward(grad, query, key, value, bias, result, logsumexp, *rest, scale=None):
    seed, _, dropout, wanted, is_causal = (*rest, False)[:5]
    _check_efficient(query, key, bias)
    _require(seed.is_cpu or not dropout, "The host reads the seed")
    call = _Attention(query, key, value, bias, dropout, is_causal, scale, seed)
    _require(logsumexp.size(2) % 32 == 0, "The logsumexp is not correctly aligned")
    *gradients, of_bias = call.gradients(grad, result, logsumexp)
    of_bias = of_bias.to(bias.dtype) if bias is not None and wanted[3] else None
    return *(_tokens_first(x, query.dtype) for x in gradients), of_bias


def _cudnn(query, key, value, bias, wants_sums, dropout=0.0, is_causal=False, *_, scale=None):
    call = _Attention(query, key, value, bias, dropout, is_causal, scale)
    sums = call.logsumexp.unsqueeze(-1) if wants_sums else None
    lengths = None, None, query.size(2), key.size(2)
    state = [torch.tensor(word, device=query.device) for word in (call.seed, 0)]
    return _laid_out_as(query, call.result()), sums, *lengths, *state, None


def _cudnn_backward(grad, query, key, value, result, logsumexp, seed, *rest, scale=None):
    _, bias, _, _, queries, keys, dropout, is_causal = rest
    _require((queries, keys) == (query.size(2), key.size(2)), "The lengths are not the operands'")
    call = _Attention(query, key, value, bias, dropout, is_causal, scale, seed)
    return tuple(map(_laid_out_as, (query, key, value), call.gradients(grad, result, logsumexp)))
