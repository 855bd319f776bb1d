"""Fails when source imports a package above its own, or a PyTorch module that we replace.

Usage: python .ci/check_layers.py [PACKAGES_FOLDER]
"""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

MAY_IMPORT = {
    "subclass_core": set(),
    "proxy_trace": {"subclass_core"},
    "funcol": {"subclass_core"},
    "dtensor": {"subclass_core", "proxy_trace", "funcol"},
}

REPLACED_BY = {
    "torch.distributed.tensor": "dtensor",
    "torch.distributed._tensor": "dtensor",  # Its former name, which still works.
    "torch.distributed._functional_collectives": "funcol",
    "torch.distributed._functional_collectives_impl": "funcol",
    "torch.fx.experimental.proxy_tensor": "proxy_trace",
}


class Names:
    """The dotted names that one file imports, or reaches from what it imports."""

    def __init__(self, tree: ast.Module) -> None:
        self._nodes = list(ast.walk(tree))
        self._bound: dict[str, set[str]] = {"__import__": {"importlib.__import__"}}
        for node in self._nodes:
            for local, name in _bindings(node):
                self._bound.setdefault(local, set()).add(name)
        for node in self._nodes:
            match node:
                case ast.Assign(targets=[ast.Name(id=local)], value=value):
                    self._bound.setdefault(local, set()).update(self._resolve(value))

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for node in self._nodes:
            match node:
                case ast.Import(names=aliases):
                    yield from ((node.lineno, alias.name) for alias in aliases)
                case ast.ImportFrom():
                    yield from ((node.lineno, name) for _, name in _bindings(node))
                case ast.Attribute() | ast.Call():
                    yield from ((node.lineno, name) for name in self._resolve(node))

    def _resolve(self, node: ast.expr) -> set[str]:
        """What an expression may name. Scopes are ignored, which can only find more."""
        match node:
            case ast.Name(id=local):
                return self._bound.get(local, set())
            case ast.Attribute(value=base, attr=attribute):
                return {f"{name}.{attribute}" for name in self._resolve(base)}
            case ast.Call(func=ast.Name(id="getattr"), args=[base, ast.Constant(attribute), *_]):
                return {f"{name}.{attribute}" for name in self._resolve(base)}
            case ast.Call(func=function):
                return _imported_by(self._resolve(function), node)
        return set()


def _bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """The local names that an import statement binds. A relative one stays in its package."""
    match node:
        case ast.Import(names=aliases):
            for alias in aliases:
                top = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top, top)
        case ast.ImportFrom(module=module, names=aliases, level=0):
            for alias in aliases:
                yield alias.asname or alias.name, f"{module}.{alias.name}"


def _imported_by(functions: set[str], call: ast.Call) -> set[str]:
    """The modules that a call of `import_module` or `__import__` names with literals."""
    name = _literal(call, 0, "name")
    if not isinstance(name, str):
        return set()
    if "importlib.import_module" in functions:
        package = _literal(call, 1, "package")
        return {importlib.util.resolve_name(name, package) if package else name}
    if "importlib.__import__" in functions:
        return {name, *(f"{name}.{member}" for member in _literal(call, 3, "fromlist") or ())}
    return set()


def _literal(call: ast.Call, position: int, keyword: str) -> object:
    given = call.args[position:] or [item.value for item in call.keywords if item.arg == keyword]
    try:
        return ast.literal_eval(given[0]) if given else None
    except (ValueError, TypeError):
        return None


def complaint(package: str, name: str) -> str | None:
    """Why the source of `package` may not use `name`, if it may not."""
    for module, ours in REPLACED_BY.items():
        if f"{name}.".startswith(f"{module}."):
            return f"{package} uses {module}, which {ours} replaces. Only tests and benchmarks may."
    top = name.partition(".")[0]
    if top in MAY_IMPORT and top != package and top not in MAY_IMPORT[package]:
        allowed = ", ".join(sorted(MAY_IMPORT[package])) or "no other package"
        return f"{package} imports {top}, but may import {allowed}. Move the code or pass it in."
    return None


def violations(packages: Path) -> list[str]:
    sources = sorted(packages.glob("*/src"))
    if not sources:
        return [f"{packages} holds no */src folder. Pass the folder of the packages."]
    found = []
    for source in sources:
        package = source.parent.name
        if package not in MAY_IMPORT:
            found.append(f"{source.parent} has no layer. Add it to MAY_IMPORT in {__file__}.")
            continue
        for path in sorted([*source.rglob("*.py"), *source.rglob("*.pyi")]):
            for line, name in sorted(Names(ast.parse(path.read_bytes(), path))):
                if reason := complaint(package, name):
                    found.append(f"{path}:{line}: {reason}")
    return list(dict.fromkeys(found))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "packages"
    sys.exit("\n".join(violations(folder)) or 0)
