"""Fails when source imports a later package or layer, or a PyTorch module that we replace.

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

# The private modules that other packages may import.
SHARED = ("subclass_core._internals", "proxy_trace._internals", "funcol._internals")

# The modules and folders of a package or folder. Each may import only those before it.
LAYERS = {
    "proxy_trace": """
        _errors _torch _checks _formulas _sizes _objects _wrappers _specs _signature _grad_fields
        _state _conditions _convention _module _graph _recording _flat _make_fx _interpreter
        _isolated _internals __init__
    """,
    "funcol": """
        _engine _cuda _errors _torch _extension _backend _arguments _calls _check _coordination
        _transports _profiling _agreement _world _in_flight _async_tensor _operators _collectives
        _variants _starting _chain _replicas _internals _launch _distributed __init__ _command
        __main__
    """,
    "dtensor": """
        _interpreter _kernels _errors _caches _torch _layout _planning _moves _rules
        _runtime _conversion _rng _handlers _compile _tensor _capture _api _random _utils __init__
        parallel checkpoint export debug huggingface
    """,
    "dtensor.parallel": "_tensor _context _experts _fsdp _infer _stored_names __init__",
    "dtensor.huggingface._pipeline": """
        cutting balancing batches parameters stage passes line pipeline __init__
    """,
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

    def __init__(self, tree: ast.Module, folder: str) -> None:
        self._nodes, self._folder = list(ast.walk(tree)), folder
        self._bound: dict[str, set[str]] = {"__import__": {"importlib.__import__"}}
        for node in self._nodes:
            for local, name in _bindings(node, folder):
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
                    yield from ((node.lineno, name) for _, name in _bindings(node, self._folder))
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


def _bindings(node: ast.AST, folder: str) -> Iterator[tuple[str, str]]:
    """The local names that an import statement binds. A relative one starts at `folder`."""
    match node:
        case ast.Import(names=aliases):
            for alias in aliases:
                top = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top, top)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            module = importlib.util.resolve_name("." * level + (module or ""), folder)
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


def _is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def _member(name: str, folder: str) -> str:
    """The part of `name` that follows `folder`, which may be none."""
    return name.removeprefix(folder).lstrip(".").partition(".")[0]


def complaint(source: str, name: str) -> str | None:
    """Why the module `source` may not use `name`, if it may not."""
    package, top = source.partition(".")[0], name.partition(".")[0]
    for module, ours in REPLACED_BY.items():
        if _is_within(name, module):
            return f"{package} uses {module}, which {ours} replaces. Only tests and benchmarks may."
    if top == package or top not in MAY_IMPORT:
        return upward_import(source, name)
    if top not in MAY_IMPORT[package]:
        allowed = ", ".join(sorted(MAY_IMPORT[package])) or "no other package"
        return f"{package} imports {top}, but may import {allowed}. Move the code or pass it in."
    member = _member(name, top)
    is_shared = any(_is_within(name, module) for module in SHARED)
    if member.startswith("_") and not member.endswith("__") and not is_shared:
        return f"{package} imports {top}.{member}, which is private. Use a public name."
    return None


def upward_import(source: str, name: str) -> str | None:
    """Why `name` is in a later layer than the module `source`, if it is."""
    for folder, layers in LAYERS.items():
        order, own, used = layers.split(), _member(source, folder), _member(name, folder)
        if _is_within(source, folder) and _is_within(name, folder) and own in order and used:
            # Any name but a layer's is one that `__init__.py` defines.
            used = used if used in order else "__init__"
            if order.index(used) > order.index(own):
                return (
                    f"{folder}.{own} imports {folder}.{used}, which is a later layer. "
                    "Move the code or pass it in."
                )
    return None


def unlisted(source: str) -> Iterator[str]:
    """A complaint for each folder whose layers do not say where the module `source` belongs."""
    for folder, layers in LAYERS.items():
        if _is_within(source, folder) and (own := _member(source, folder)) not in layers.split():
            yield f"{folder}.{own} has no layer. List it in LAYERS[{folder!r}] in {__file__}."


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
            module = ".".join(path.relative_to(source).with_suffix("").parts)
            found += unlisted(module)
            names = Names(ast.parse(path.read_bytes(), path), module.rpartition(".")[0])
            for line, name in sorted(names):
                if reason := complaint(module, name):
                    found.append(f"{path}:{line}: {reason}")
    return list(dict.fromkeys(found))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "packages"
    sys.exit("\n".join(violations(folder)) or 0)
