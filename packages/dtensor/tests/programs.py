"""Random programs of views and writes. They are text, so that a failure shows its own repro."""

import math
import random

import torch
from oracle import arrangements, sample

SHAPES = [(4, 6), (5, 3), (1, 4), (12,), (2, 3, 4)]


def run(line, names):
    exec(line, {"torch": torch}, names)


class Program:
    """Lines that are valid on the plain tensor `t0`, and the other operands that they name.

    Attributes:
        inputs: By name, a tensor and its arrangement; None leaves it plain.
    """

    def __init__(self, seed, mesh_shape, *, dtype=torch.float64, differentiable=False, length=10):
        self._random, self._mesh_shape = random.Random(seed), mesh_shape
        self._dtype, self._differentiable = dtype, differentiable
        self.inputs, self.lines = {}, []
        self._names, self._aliases = {}, ["t0"]
        torch.manual_seed(seed)
        self._input("t0", self._random.choice(SHAPES), dtype)
        while len(self.lines) < length:
            self._extend()

    def __str__(self):
        inputs = [f"# {name}: {list(x.shape)} {where}" for name, (x, where) in self.inputs.items()]
        return "\n".join(inputs + self.lines)

    def _input(self, name, shape, dtype, plain=False):
        reductions = ("sum",) if dtype.is_complex else ("sum", "max")
        where = self._random.choice(arrangements(shape, self._mesh_shape, reductions))
        self.inputs[name] = (sample(*shape, dtype=dtype), None if plain else where)
        self._names[name] = self.inputs[name][0].clone()
        return name

    def _extend(self):
        name = self._random.choice(self._aliases + self._aliases[-2:])
        tensor, new = self._names[name], f"t{len(self._aliases)}"
        if _overlaps(tensor) or self._random.random() < 0.55:
            line = f"{new} = {name}{self._random.choice(self._views(tensor))}"
        else:
            line = self._write(name, tensor)
        try:
            run(line, self._names)
        except (RuntimeError, IndexError):
            return  # Not every view exists for every shape and stride.
        self.lines.append(line)
        if new in self._names:
            self._aliases.append(new)

    def _views(self, x):
        pick = self._random.randrange
        views = [f".unsqueeze({pick(x.ndim + 1)})", ".squeeze()", ".view(-1)", ".reshape(-1)"]
        views += [f".view({pick(2, 5)}, -1)", f".expand(2, *{list(x.shape)})", ".contiguous()"]
        if x.ndim and x.numel():
            dim = pick(x.ndim)
            size, before = x.size(dim), ":, " * dim
            start = pick(size)
            views += [f"[{before}{start}:{pick(start, size) + 1}]", f"[{before}{start}]"] * 2
            views += [f"[{before}{pick(2)}::2]", f".chunk(2, {dim})[-1]", f".unbind({dim})[0]"]
            views += [f".transpose({dim}, {pick(x.ndim)})", ".diagonal()"]
            views += [f".unfold({dim}, 2, {pick(1, 3)})"]
        if x.is_complex():
            views += [".conj()"] * 5 + [".real", ".imag"] * 2
        if not self._differentiable:
            views += [".detach()", f".as_strided((2, 2), ({pick(2, 4)}, 1), {pick(3)})"]
        return views

    def _write(self, name, x):
        shape = x.shape[self._random.choice([0, 0, 1]) :]
        other = f"u{len(self.inputs)}"
        writes = [".add_(1)", ".mul_(2)", ".neg_()", ".zero_()", ".fill_(3)", ".cumsum_(0)"]
        writes += [f".add_({other})", f".sub_({other})", f".copy_({other})", f"[...] = {other}"]
        lines = [name + write for write in writes]
        if not x.is_complex():
            lines += [f"{name}.clamp_(-1, 1)", f"{name}[{name} > 0] = -2"]
        if not self._differentiable:
            lines += [f"torch.add({name}, {other}, out={name})", f"{name}.t_()"]
            lines += [f"{name}.unsqueeze_(0)", f"{name}.data = {name}.data * 2"]
        line = self._random.choice(lines)
        if other in line:
            self._input(other, shape, x.dtype, plain=self._random.random() < 0.25)
        return line


def _overlaps(x):
    reach = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    if x.numel() == 0:
        return False
    addresses = torch.arange(reach + 1).as_strided(x.shape, x.stride())
    return len(addresses.unique()) < math.prod(x.shape)
