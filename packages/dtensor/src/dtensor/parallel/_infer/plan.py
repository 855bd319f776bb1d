"""The plan that `infer_plan` returns, and how it prints."""

import collections
from collections.abc import Iterable, Mapping
from typing import final

from dtensor._api.module_names import numberless
from dtensor.parallel._tensor.plans import matches
from dtensor.parallel._tensor.style import ParallelStyle


@final
class InferredPlan(dict[str, ParallelStyle]):
    """A dictionary from module names to styles, which prints as Python source.

    In print, a `*` stands for all the numbered modules at its place. Such a key also works with
    `plan[key]`, `plan[key] = style` and `del plan[key]`.

    Args:
        styles: The styles, by module name.
        left_whole: Why each large weight has no style, by the parameter's name. It is kept as an
            attribute.
        modules: The names of all the model's modules, over which a `*` ranges.
    """

    def __init__(
        self,
        styles: Mapping[str, ParallelStyle] | None = None,
        left_whole: Mapping[str, str] | None = None,
        modules: Iterable[str] = (),
    ) -> None:
        super().__init__(styles or {})
        self.left_whole = dict(left_whole or {})
        self._modules = list(modules)

    def _matching(self, key: str) -> list[str]:
        return [key] if key in self else [name for name in self if matches(name, key)]

    def __missing__(self, key: str) -> ParallelStyle:
        styles = {repr(self[name]): self[name] for name in self._matching(key)}
        if len(styles) != 1:
            raise KeyError(key)
        return styles.popitem()[1]

    def __setitem__(self, key: str, style: ParallelStyle) -> None:
        layers = [name for name in self._modules if matches(name, key)]
        for name in layers or [key]:
            super().__setitem__(name, style)

    def __delitem__(self, key: str) -> None:
        for name in self._matching(key) or [key]:
            super().__delitem__(name)

    def __reduce__(self) -> tuple[object, ...]:
        return InferredPlan, (dict(self), self.left_whole, self._modules)

    def __repr__(self) -> str:
        styles = _folded({name: repr(style) for name, style in self.items()}, self._modules)
        lines = ["{", *(f"    {name!r}: {style}," for name, style in styles.items()), "}"]
        reasons = {
            name: numberless(reason) if numberless(name) != name else reason
            for name, reason in self.left_whole.items()
            if name.rpartition(".")[0] not in self
        }
        if reasons:
            lines.append("# Left whole:")
            attributes = {name.rpartition(".")[2] for name in reasons}
            weights = [f"{module}.{name}" for module in self._modules for name in attributes]
            notes = (f"{name}: {reason}" for name, reason in _folded(reasons, weights).items())
            lines += [f"#   {note if note.isprintable() else repr(note)}" for note in notes]
        return "\n".join(lines)


def _folded(texts: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """`texts`, with one entry for all `names` that differ only in numbers, if they are alike."""
    alike = collections.defaultdict(list)
    for name in names:
        alike[numberless(name)].append(name)
    patterns: dict[str, str] = {}
    for group in alike.values():
        if len({texts.get(name) for name in group}) == 1:
            columns = zip(*(name.split(".") for name in group), strict=True)
            pattern = ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
            patterns |= dict.fromkeys(group, pattern)
    return {patterns.get(name, name): text for name, text in texts.items()}
