"""The notation in which an operator says how it may be sharded."""

import enum
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import EllipsisType
from typing import Any, final

from dtensor._errors import ShardingError
from dtensor._layout.placement import REDUCTIONS

Factor = str | int


@final
@dataclass(frozen=True)
class Window:
    """In a `Signature`, a dimension that covers a part of a factor, as a slice does.

    Args:
        factor: The factor's name or number.
        start: The first position.
        stop: The position after the last.
    """

    factor: Factor
    start: int
    stop: int


Term = Factor | tuple[Factor, ...] | Window | EllipsisType | None
"""One dimension: a factor; a compound of factors, outermost first; a window; or None for whole."""

Dims = str | Sequence[Term]


class Linearity(enum.Enum):
    SEPARATE = "linear in each operand while the others are fixed, like a product"
    JOINT = "linear in all operands together, like a sum"


SEPARATE = Linearity.SEPARATE
"""Linear in each operand while the others are fixed, like a product. One may stay `Partial`."""

JOINT = Linearity.JOINT
"""Linear in all operands together, like a sum. All may stay `Partial` at once."""


@final
@dataclass(frozen=True)
class Signature:
    """How the dimensions of an operator's tensors correspond, as in `einsum`.

    In `"m k, k n -> m n"` each name is a factor. Ranks may divide any factor among them; a result
    that lacks that factor is then `Partial`. `_` is a dimension that must be whole, `(g r)` is one
    made of two factors, and `...` stands for dimensions that broadcast. An operand's dimension of
    size 1 broadcasts against a larger factor. A factor whose sizes disagree otherwise stays whole.

    Dimensions may also be a list, in which a name or an integer is a factor, None is whole, a tuple
    is made of several factors, and a `Window` is a part of one. Several names of arguments, factors
    or reductions may be given as one string, with spaces between them.

    Args:
        inputs: The whole signature as text, with one entry for each tensor argument of the
            schema. Or the operands' dimensions: one entry an operand, or by argument name.
        outputs: The results' dimensions, unless `inputs` is text. The last entry repeats.
        linear: Which operands may stay `Partial`: `SEPARATE`, `JOINT`, or the names of the
            arguments in which, together, the operator is linear.
        added: Arguments that are added to the result, as a bias is, and so must count once.
        unread: Arguments of which only the dtype, the device and perhaps the shape matter. A
            reduction pending in them stays so, and if all their dimensions are `_` they never move.
        anchor: An argument that must not move, so the work is divided as it is. It must not be
            `Partial`, nor split where the signature is whole.
        commutes: The pending reductions that `linear` holds for.
        reduce: How the ranks' results combine where a divided factor is missing from them; or one
            entry a result. None says that `local` has already made them equal.
        whole: Factors that must not be divided.
        sizes: The sizes of factors that the shapes leave open.
        arguments: From a rank's `Share` to the arguments that differ on it, such as sizes.
        local: Runs in place of the operator, as `local(share, *args, **kwargs)`.
        when: Use `local` only where one of these factors is divided. It is then also called on
            ranks that hold none of them.
        always: Use `local` also where none of the factors in `when` is divided.
        communicates: Whether `local` calls the share's collectives.
        spread: The factor that the ranks of a style's group divide, where they all hold the
            operands whole.
        ring: Two factors that no tensor has both of. The second is divided only together with the
            first, and `local` then passes what has it from rank to rank, with `start_passing`.

    Raises:
        ShardingError: The text cannot be read, or an option names an unknown reduction or a factor
            that the text lacks.
    """

    inputs: str | Sequence[Dims] | Mapping[str, Dims]
    outputs: Sequence[Dims] = ()
    _: KW_ONLY
    linear: Linearity | Collection[str] = ()
    added: Collection[str] = ()
    unread: Collection[str] = ()
    anchor: str | None = None
    commutes: Collection[str] = ("sum", "avg")
    reduce: str | Sequence[str | None] | None = "sum"
    whole: Collection[Factor] = ()
    sizes: Mapping[Factor, int] = field(default_factory=dict)
    arguments: Callable[[Any], Mapping[str, Any]] | None = None
    local: Callable[..., Any] | None = None
    when: Collection[Factor] | None = None
    always: bool = False
    communicates: bool = False
    spread: Factor | None = None
    ring: Sequence[Factor] = ()

    def __post_init__(self) -> None:
        for name in ("linear", "added", "unread", "commutes", "whole", "when", "ring"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, tuple(value.split()))
        reductions = [self.reduce] if isinstance(self.reduce, str) else self.reduce or ()
        check_names("reduce", [r for r in reductions if r is not None], REDUCTIONS, "reductions")
        check_names("commutes", self.commutes, REDUCTIONS, "reductions")
        if self.ring and (len(self.ring) != 2 or self.local is None):
            raise ShardingError(
                f"The sharding rule has ring={self.ring!r}. Name two factors, and give the "
                "`local` function that passes the second round."
            )
        if isinstance(self.inputs, str):
            parse(self.inputs)
            factors = sorted(set(re.findall(_NAME, self.inputs)))
            for name in ("whole", "when", "sizes", "ring"):
                check_names(name, getattr(self, name) or (), factors, "signature's factors")

    def reduction(self, result: int) -> str | None:
        """What `reduce` says for one result.

        Args:
            result: Its index.
        """
        if self.reduce is None or isinstance(self.reduce, str):
            return self.reduce
        return self.reduce[result]


def talks_along(signature: Signature, factor: Factor) -> bool:
    """Whether the local function makes collectives where `factor` is divided."""
    is_handled = signature.when is None or factor in signature.when
    return (signature.communicates and is_handled) or factor in signature.ring[1:]


def check_names(option: str, given: Iterable[Any], known: Sequence[str], kind: str) -> None:
    """Refuse a misspelt name. Ignoring it could count a bias twice, or divide what is whole."""
    for name in given:
        if name not in known:
            raise ShardingError(
                f"The sharding rule has {option}={name!r}. Use one of the {kind}: "
                f"{', '.join(known)}."
            )


_NAME = r"[A-Za-z]\w*"
_TERM = re.compile(rf"\s*(\.\.\.|_(?!\w)|{_NAME}|\(\s*{_NAME}(?:\s+{_NAME})*\s*\))\s*")


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> tuple[tuple[Dims, ...], tuple[Dims, ...]]:
    """The dimensions of the inputs, and of the outputs, of a signature written as text."""
    if text.count("->") != 1:
        raise ShardingError(
            f"The signature {text!r} needs one '->' between its operands and its results, as in "
            "'m k, k n -> m n'."
        )
    inputs, outputs = ([parse_dims(part) for part in side.split(",")] for side in text.split("->"))
    return tuple(inputs), tuple(outputs)


@functools.lru_cache(maxsize=1024)
def parse_dims(text: str) -> tuple[Term, ...]:
    if _TERM.sub("", text).strip() or text.count("...") > 1:
        raise ShardingError(
            f"Cannot read the dimensions {text.strip()!r}. Separate them by spaces; each is a "
            "name, names in parentheses, '_', or at most one '...'."
        )
    special: dict[str, Term] = {"...": ..., "_": None}
    return tuple(
        tuple(word[1:-1].split()) if word[0] == "(" else special.get(word, word)
        for word in _TERM.findall(text)
    )
