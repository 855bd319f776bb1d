"""A Sphinx extension that lists ATen's operators by the way in which `dtensor` runs them.

The ways are read from the operators' records, so the page follows the rules that exist.
"""

import enum
import functools
import itertools
import re
from collections import defaultdict

import torch
from docutils import nodes
from sphinx.util.docutils import SphinxDirective

from dtensor._handlers import draws, entry, geometry
from dtensor._planning.record import record_of
from dtensor._planning.schema import describe, functional_variant
from dtensor._planning.trial import usable_decomposition

aten = torch.ops.aten


class Way(enum.StrEnum):
    SHARDED = "sharded"
    COMPOSITE = "always decomposed"
    TRIED = "decomposed where that sends less"
    GATHERED = "gathered"


# These have handlers of their own, which need the whole tensor or its whole memory.
NEED_THE_WHOLE = ("_local_scalar_dense", "allclose", "as_strided", "resize_", "resize_as_")
# These only keep the generators in step, around the way that the operator has anyway.
AROUND = (None, draws.run_in_step, draws.run_whole, draws.run_rrelu)
OF_OTHER_BACK_ENDS = re.compile(
    r"sparse|coalesce|^_?(c?row_|c?col_)?(indices|values)(_copy)?$|_(csr|coo)\b|_dim[IV]|_nnz"
    r"|(?<!scalar_)dense|spmm|_spdiags|_spsolve|cslt|nested|jagged|padded_tensor"
    r"|quantiz|_quant_|^q_|qscheme|qparams|int_repr|int4|_obs_|fbgemm"
    r"|mkldnn|miopen|cudnn|nnpack|triton|mps|overrideable|thnn|^_?slow_conv|depthwise"
    r"|^_test_|_foobar|^_cast_"
)


def way_of(op):
    """How `op`, an overload with no `out=`, runs; None if it refuses DTensors or takes none."""
    record, variant = record_of(op), functional_variant(op)
    if not record.schema.tensors:
        return None
    if record.handler is entry.take_apart:
        return Way.COMPOSITE
    if record.handler is geometry.change_view:
        return None if variant is None else way_of(variant)
    if op.overloadpacket.__name__ in NEED_THE_WHOLE:
        return Way.GATHERED
    if record.rule is not None or record.handler not in AROUND:
        return Way.SHARDED
    tried = variant or op
    only_computes = not (describe(tried).written or describe(tried).is_view)
    return Way.TRIED if only_computes and usable_decomposition(tried) else Way.GATHERED


def overloads():
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "aten":
            packet, _, overload = name.partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


def names_of(name, ways):
    """The fewest names for the overloads of the operator `name`, in place or not, by their way."""
    by_packet = defaultdict(dict)
    for op, way in ways.items():
        by_packet[op.overloadpacket.__name__][op.__name__] = way
    if name in by_packet and len(set(ways.values())) == 1:
        return {name: next(iter(ways.values()))}
    names = {}
    for packet, each in by_packet.items():
        distinct = set(each.values())
        names |= {packet: distinct.pop()} if len(distinct) == 1 else each
    return names


@functools.cache
def coverage():
    """The way of each listed name, and the number of operators that are left out."""
    operators = defaultdict(dict)
    for op in overloads():
        if not describe(op).outs and (way := way_of(op)) is not None:
            name = op.overloadpacket.__name__
            operators[name if name.endswith("__") else name.removesuffix("_")][op] = way
    listed = [
        names_of(name, ways)
        for name, ways in operators.items()
        if Way.SHARDED in ways.values() or not OF_OTHER_BACK_ENDS.search(name)
    ]
    names = {name: way for each in listed for name, way in each.items()}
    return names, len(operators) - len(listed)


class Counts(SphinxDirective):
    """A table of how many names take each way."""

    def run(self):
        names, left_out = coverage()
        ways = list(names.values())
        lines = [
            f"| Way, with torch {torch.__version__.partition('+')[0]} | Names |",
            "|---|--:|",
            *(f"| {way.capitalize()} | {ways.count(way)} |" for way in Way),
            f"| Not listed | {left_out} |",
        ]
        return self.parse_text_to_nodes("\n".join(lines))


class Operators(SphinxDirective):
    """The names that take the way in the directive's body, with a paragraph for each initial."""

    has_content = True

    def run(self):
        wanted = Way(*self.content)
        names = [name for name, way in coverage()[0].items() if way is wanted]
        names.sort(key=lambda name: name.strip("_").lower())
        groups = itertools.groupby(names, lambda name: len(names) > 50 and name.strip("_")[0])
        return [
            nodes.paragraph("", "", nodes.Text(", ".join(group)), classes=["operators"])
            for _, group in groups
        ]


def setup(app):
    app.add_directive("operator-counts", Counts)
    app.add_directive("operators", Operators)
    return {"parallel_read_safe": True}
