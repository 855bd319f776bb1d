"""Random programs on tensors. They are text, so that a failure shows its own repro."""

import math
import random
from typing import NamedTuple

import torch
from oracle import Arrangement, P, R, arrangements, part, sample

from dtensor import DTensor, Shard

SHAPES = [(4, 6), (5, 3), (1, 4), (12,), (2, 3, 4)]


def run(line, names):
    exec(line, {"torch": torch, "F": torch.nn.functional}, names)


class Program:
    """Views and writes that are valid on the plain tensor `t0`, and the operands that they name.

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
        line = self._random.choice(self._writes(name, x, other))
        if other in line:
            self._input(other, shape, x.dtype, plain=self._random.random() < 0.25)
        return line

    def _writes(self, name, x, other):
        writes = [".add_(1)", ".mul_(2)", ".neg_()", ".zero_()", ".fill_(3)", ".cumsum_(0)"]
        writes += [f".add_({other})", f".sub_({other})", f".copy_({other})", f"[...] = {other}"]
        lines = [name + write for write in writes]
        if not x.is_complex():
            lines += [f"{name}.clamp_(-1, 1)", f"{name}[{name} > 0] = -2"]
        if not self._differentiable:
            lines += [f"torch.add({name}, {other}, out={name})", f"{name}.t_()"]
            lines += [f"{name}.unsqueeze_(0)", f"{name}.data = {name}.data * 2"]
        return lines


class Setting(NamedTuple):
    """All that may change between two runs of a `VariedProgram`."""

    shape: tuple
    memory_order: int = 0
    """Seeds the order of each operand's dimensions in memory; 0 leaves them contiguous."""
    scalars: tuple = (2.0, 0.5)
    dtype: torch.dtype = torch.float32
    requires_grad: bool = False
    mode: str = "enable_grad"
    default_dtype: torch.dtype = torch.float32
    autocast: bool = False


# Equal numbers, which a cache may take for each other, come in the same places.
_SCALARS = [(2, 0.5), (1.0, 0.0), (1, -0.0), (True, 0), (0.0, False), (-0.0, 1.0), (math.nan, 2.0)]
_SCALARS += [(-2.0, math.inf), (0.5, math.nan)]


class VariedProgram(Program):
    """Operators too, in lines that hold for any `Setting`, or raise there as on plain tensors.

    The lines name the scalars `a` and `b`, and make each operand with `new`, in sizes that follow
    from those of `t0`. Values are small multiples of 1/2, so that arithmetic is exact; a result
    that is rounded is not used again.

    Attributes:
        settings: Each differs from the one before, or from the first, in little, so that a cache
            whose key lacks that little gives a wrong answer.
    """

    def __init__(self, seed, mesh_shape, length=12):
        self._seed, self._random, self._mesh_shape = seed, random.Random(seed), mesh_shape
        self._differentiable = self._random.random() < 0.6
        first = Setting(self._random.choice([(4, 6), (5, 3), (3, 4), (6,), (2, 3, 4)]))
        self.settings = self._vary(first)
        self.lines, self._aliases, self._repeating, self._operands = [], [], set(), 0
        self._names = self.names(first)
        self._add(f"t0 = {self._new('shape', kinds=('leaf', 'result', 'result'))}")
        while len(self.lines) < length:
            self._extend()

    def __str__(self):
        return "\n".join([f"# Seed {self._seed}", *self.lines])

    def names(self, setting, mesh=None, parts=None):
        """What the lines start from: plain tensors if `mesh` is None. `parts` saves cutting."""

        def new(number, shape, where, kind, below=None):
            if (key := (number, tuple(shape), below)) not in (
                known := {} if parts is None else parts
            ):
                values = _values(number, shape, setting, below)
                is_placed = mesh is not None and where is not None
                where = _fitted(where, shape) if is_placed else None
                known[key] = values, where, part(values, mesh, where) if is_placed else values
            values, where, local = known[key]
            order = list(range(values.ndim))
            if setting.memory_order:
                random.Random(setting.memory_order + number).shuffle(order)
            x = _laid_out(local, order)
            if where is not None:
                geometry = {"shape": values.shape, "stride": _laid_out(values, order).stride()}
                x = DTensor.from_local(x, mesh, where.placements, order=where.order, **geometry)
            tracks = setting.requires_grad and x.is_floating_point() and kind != "constant"
            x = torch.nn.Parameter(x, tracks) if kind == "parameter" else x.requires_grad_(tracks)
            names[f"u{number}"] = x
            return x.clone() if kind == "result" else x

        names = {
            "new": new,
            "shape": setting.shape,
            **dict(zip("ab", setting.scalars, strict=True)),
        }
        return names

    def _vary(self, first):
        choice, dim = self._random.choice, self._random.randrange(len(first.shape))

        def resized(size, dim=dim):
            return (*first.shape[:dim], size, *first.shape[dim + 1 :])

        def change():
            return choice([
                {"shape": resized(choice([0, 1, 2, 7]), self._random.randrange(len(first.shape)))},
                {"memory_order": self._random.randrange(1, 100)},
                {"scalars": choice(_SCALARS)},
                {"scalars": choice(_SCALARS)},
                {"dtype": choice([torch.float64, torch.int64])},
                {"requires_grad": True},
                {"requires_grad": True, "mode": "no_grad"},
                {"mode": choice(["no_grad", "inference_mode"])},
                {"default_dtype": torch.float64},
                {"autocast": True},
            ])  # fmt: skip

        if self._random.random() < 0.5:
            first = first._replace(
                **choice([{"mode": "no_grad"}, {"dtype": torch.int64}, change()])
            )
        settings = [first, *(first._replace(shape=resized(first.shape[dim] + n)) for n in (1, 2))]
        for _ in range(6):
            changed = choice([first, settings[-1]])._replace(**change())
            settings += [changed] * (changed not in settings)
        return settings

    def _new(self, shape, kinds=("leaf", "parameter", "constant"), plain=0.0, below=None):
        """The text of a new operand. A mesh dimension has a tensor dimension, "R" or "P"."""
        options = [0, 0, 1, -1, "R", "R"] + ["P"] * (below is None)
        where = [self._random.choice(options) for _ in self._mesh_shape]
        where = None if self._random.random() < plain else where
        self._operands += 1
        rest = "" if below is None else f", below={below}"
        return f"new({self._operands}, {shape}, {where}, {self._random.choice(kinds)!r}{rest})"

    def _extend(self):
        name = self._random.choice(self._aliases + self._aliases[-2:])
        x, new, draw = self._names[name], f"t{len(self.lines)}", self._random.random()
        other = self._new(f"{name}.shape{self._random.choice(['', '', '[1:]'])}", plain=0.2)
        if draw < 0.25:
            view = self._random.choice(
                [*self._views(x), ".flatten()", ".t()", ".mT", "[..., None]"]
            )
            line = f"{new} = {name}{view}"
            # Elements may repeat at some sizes, and a write to them has no one result.
            if name in self._repeating or view.startswith((".expand", ".unfold", ".as_strided")):
                self._repeating.add(new)
        elif draw < 0.5 and name not in self._repeating:
            line = self._random.choice(self._writes(name, x, other) + self._updates(name, other))
        elif draw < 0.6:
            line = f"r{len(self.lines)} = {self._random.choice(self._rounded(name, other))}"
        else:
            line = f"{new} = {self._random.choice(self._operators(name, x, other))}"
            if name in self._repeating:  # Some return their operand.
                self._repeating.add(new)
        if self._random.random() < 0.12:
            line = f"with torch.{self._random.choice(['no_grad', 'enable_grad'])}(): {line}"
        self._add(line)

    def _add(self, line):
        try:
            run(line, self._names)
        except (RuntimeError, IndexError, ValueError):
            return
        if (new := f"t{len(self.lines)}") in self._names:
            self._aliases.append(new)
        self.lines.append(line)

    def _operators(self, t, x, u):
        dim, v = self._random.randrange(max(x.ndim, 1)), self._random.choice(self._aliases)
        rows, columns = (
            self._new(s, plain=0.1) for s in (f"(4, {t}.size(-1))", f"({t}.size(-1), 4)")
        )
        bias, out = self._new("(4,)", plain=0.1), self._new(f"{t}.shape", ["constant"])
        tokens = self._new("(2, 3)", ["constant"], plain=0.5, below=f"{t}.size(0)")
        lines = [f"{t} {sign} {operand}" for sign in "+-*" for operand in (u, v, "a")]
        lines += [f"{u} + {t}", f"b - {t}", f"b * {t}", f"{t} / b", f"-{t}", f"{t} ** 2"]
        lines += [f"{t}.add({u}, alpha=a)", f"{t}.mul(b)", f"{t}.relu()", f"{t}.clamp(max=a)"]
        lines += [f"torch.where({t} > 0, {u}, b)", f"{t}.masked_fill({u} > 0, a)"]
        lines += [f"torch.full_like({t}, b)", f"{t}.clone()", f"{t}.double()", f"{t}.abs()"]
        lines += [f"{t}.sum()", f"{t}.sum({dim})", f"{t}.sum({dim}, True)", f"{t}.amax({dim})"]
        lines += [f"{t}.cumsum({dim})", f"torch.cat([{t}, {t}], {dim})", f"torch.stack([{t}, {v}])"]
        lines += [f"{t} @ {columns}", f"{t}.mm({columns})", f"torch.addmm({bias}, {t}, {columns})"]
        lines += [f"F.linear({t}, {rows})", f"F.linear({t}, {rows}, {bias})"] * 2
        lines += [f"F.embedding({tokens}, {t})", f"F.embedding({tokens}, {t}, padding_idx=0)"] * 2
        lines += [f"torch.mul({t}, a, out={out})", f"torch.add({t}, {u}, out={out})"]
        return [*lines, f"torch._foreach_mul([{t}, {v}], a)[0]"]

    def _rounded(self, t, u):
        lines = [f"{t}.softmax(-1)", f"{t}.mean(0)", f"{t}.abs().sqrt()", f"{t}.tanh()"]
        return [*lines, f"{t} / ({u}.abs() + 1)", f"{t} > a", f"{t}.argmax()", f"{t}.sum().item()"]

    def _updates(self, t, u):
        lines = [f"{t}.{method}_({scalar})" for method in ("add", "mul") for scalar in "ab"]
        lines += [f"{t}.div_(a)", f"{t}.sub_({u}, alpha=b)", f"{t}.fill_(b)", f"{t} += a"]
        lines += [f"{t}.addcmul_({u}, {t}.sign(), value=a)", f"{t}.mul_({u})", f"{t} *= b"]
        lines += [f"torch._foreach_add_([{t}], [{u}], alpha=b)", f"torch._foreach_mul_([{t}], a)"]
        return [*lines, f"{t}.requires_grad_()"]


def _values(number, shape, setting, below):
    generator = torch.Generator().manual_seed(number)
    if below is not None:
        return torch.randint(max(below, 1), tuple(shape), generator=generator)
    return torch.randint(-3, 4, tuple(shape), generator=generator).to(setting.dtype)


def _fitted(where, shape):
    placements = [
        P if each == "P" else R if each == "R" or not shape else Shard(each % len(shape))
        for each in where
    ]
    return Arrangement(tuple(placements))


def _laid_out(tensor, order):
    """A copy with a version of 0, whose dimensions lie in memory in this order."""
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor).data


def _overlaps(x):
    reach = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    if x.numel() == 0:
        return False
    addresses = torch.arange(reach + 1).as_strided(x.shape, x.stride())
    return len(addresses.unique()) < math.prod(x.shape)
