"""The places in which Python keeps a value. Each kind is read and written as a dictionary."""

import random
import sys
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Container, Iterable
from operator import is_
from types import CellType, MemberDescriptorType
from typing import Any, final

import torch

from proxy_trace._torch import cut_history, hooks_of

Entries = dict[Any, Any]

# A longer container is taken for a data set, and is not searched.
LONGEST = 20_000
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "not set"})()


class Holder(ABC):
    """Some entries of `owner`, and what they were when it was found."""

    is_named = False
    """Code gets at an entry by a name that it spells out, and not by an index or a loop."""
    is_foreign = False
    """It is a library's own affair, such as a registry that an import fills."""
    read_names: Container[str] | None = None
    """The names that are read here, where only one function can read them."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.before = self.read()

    @abstractmethod
    def read(self) -> Entries: ...

    @abstractmethod
    def write(self, entries: Entries) -> None: ...

    @property
    def is_searched(self) -> bool:
        """Whether its values may lead to more state."""
        return len(self.before) <= LONGEST

    def is_log(self, key: Any) -> bool:
        """Whether this is a variable that its function only writes to."""
        return self.read_names is not None and key not in self.read_names

    def changes(self) -> Entries:
        """What the entries that differ from `before` are now."""
        now = self.read()
        return differences(self.before, now) if now or self.before else {}

    def is_reordered(self) -> bool:
        """Whether the same entries now come in another order, where that counts."""
        return False

    def live(self) -> list[Collection[Any]] | None:
        """Views whose items stay the same objects while nothing changes, if there are such."""
        return None


def differences(old: Entries, new: Entries) -> Entries:
    """The entries of `new` that are not those of `old`, with `ABSENT` for what is gone."""
    if len(old) == len(new) and all(map(is_, (*old, *old.values()), (*new, *new.values()))):
        return {}
    pairs = ((key, new.get(key, ABSENT)) for key in old | new)
    return {key: now for key, now in pairs if now is not old.get(key, ABSENT)}


def _update(target: dict[Any, Any], old: Entries, new: Entries) -> None:
    for key, value in differences(old, new).items():
        if value is ABSENT:
            del target[key]
        else:
            target[key] = value


@final
class Parts(Holder):
    """What cannot change, such as the items of a tuple or the object of a method."""

    def __init__(self, owner: Any, parts: Iterable[Any]) -> None:
        self.owner, self.before = owner, dict(enumerate(parts))

    def read(self) -> Entries:
        return self.before

    def write(self, entries: Entries) -> None:
        pass

    def live(self) -> list[Collection[Any]]:
        return []


@final
class Items(Holder):
    """A dictionary, past the methods of a subclass, which may refuse writes or add to them."""

    def __init__(self, owner: dict[Any, Any]) -> None:
        self._base: Any = OrderedDict if isinstance(owner, OrderedDict) else dict
        super().__init__(owner)

    def read(self) -> Entries:
        return dict(self._base.items(self.owner)) if self._base.__len__(self.owner) else {}

    def write(self, entries: Entries) -> None:
        base = self._base
        if not all(map(is_, base.keys(self.owner), entries)) or len(self.owner) > len(entries):
            base.clear(self.owner)
        for key, value in entries.items():
            base.__setitem__(self.owner, key, value)

    def is_reordered(self) -> bool:
        if len(self.before) < 2 or (keys := self._base.keys(self.owner)) != self.before.keys():
            return False
        places = {
            key: place for place, key in enumerate(self.before)
        }  # A tensor has no plain `==`.
        return any(places[key] != place for place, key in enumerate(keys))

    def live(self) -> list[Collection[Any]]:
        return [self._base.keys(self.owner), self._base.values(self.owner)]


@final
class Elements(Holder):
    """A list, a deque or a set."""

    def read(self) -> Entries:
        if isinstance(self.owner, set):
            return {item: item for item in self.owner}
        return dict(enumerate(self.owner))

    def write(self, entries: Entries) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(entries.values())

    def live(self) -> list[Collection[Any]]:
        return [self.owner]


@final
class Attributes(Holder):
    """An object's `__dict__`, slots and class, past its `__setattr__`."""

    is_named = True

    def __init__(self, owner: Any, slots: dict[str, MemberDescriptorType]) -> None:
        has_dict = type(owner).__dictoffset__ != 0
        self.own = object.__getattribute__(owner, "__dict__") if has_dict else {}
        self._slots = slots
        super().__init__(owner)

    def read(self) -> Entries:
        entries = {"__class__": type(self.owner), **self.own}
        for name, slot in self._slots.items():
            try:
                entries[name] = slot.__get__(self.owner)
            except AttributeError:
                continue
        return entries

    def write(self, entries: Entries) -> None:
        for name, value in differences(self.read(), entries).items():
            if name == "__class__":
                object.__setattr__(self.owner, name, value)
            elif name not in self._slots:
                _update(self.own, {name: self.own.get(name, ABSENT)}, {name: value})
            elif value is ABSENT:
                self._slots[name].__delete__(self.owner)
            else:
                self._slots[name].__set__(self.owner, value)

    def live(self) -> list[Collection[Any]] | None:
        return None if self._slots else [self.own.keys(), self.own.values()]


@final
class Scope(Holder):
    """The entries with these `names` of a class, or of a dictionary of globals."""

    is_named = True

    def __init__(self, owner: type | dict[str, Any], names: frozenset[str]) -> None:
        self._names = names
        self.space: Any = vars(owner) if isinstance(owner, type) else owner
        super().__init__(owner)

    def read(self) -> Entries:
        return {name: self.space[name] for name in self._names.intersection(self.space)}

    def widen(self, names: frozenset[str]) -> Entries:
        """Take in more names, and return their entries."""
        known, self._names = self._names, names
        added = {name: value for name, value in self.read().items() if name not in known}
        self.before |= added
        return added

    def write(self, entries: Entries) -> None:
        if not isinstance(self.owner, type):
            _update(self.owner, self.read(), entries)
            return
        for name, value in differences(self.read(), entries).items():
            if value is ABSENT:
                type.__delattr__(self.owner, name)
            else:
                type.__setattr__(self.owner, name, value)


@final
class Variable(Holder):
    """A variable that a function closes over."""

    is_named = True

    def __init__(self, owner: CellType, name: str) -> None:
        self._name = name
        super().__init__(owner)

    def read(self) -> Entries:
        try:
            return {self._name: self.owner.cell_contents}
        except ValueError:  # It has no value yet.
            return {}

    def write(self, entries: Entries) -> None:
        if entries:
            self.owner.cell_contents = entries[self._name]
        else:
            del self.owner.cell_contents


@final
class Definition(Holder):
    """What a function is, which tools that reload a module change in place."""

    def read(self) -> Entries:
        names = ("__code__", "__defaults__", "__kwdefaults__")
        return {name: getattr(self.owner, name) for name in names}

    def write(self, entries: Entries) -> None:
        for name, value in entries.items():
            setattr(self.owner, name, value)


@final
class Autograd(Holder):
    """What autograd keeps on a leaf. An operator on fake tensors can change that of a real one."""

    def read(self) -> Entries:
        tensor = self.owner
        return {
            "is_leaf": tensor.is_leaf,
            "requires_grad": tensor.requires_grad,
            "grad": tensor.grad if tensor.is_leaf else None,
            **{key: hook for hooks in hooks_of(tensor) for key, hook in hooks.items()},
        }

    def write(self, entries: Entries) -> None:
        tensor = self.owner
        if not tensor.is_leaf:  # It was written to in place, with something that requires grad.
            cut_history(tensor)
        if tensor.requires_grad != entries["requires_grad"]:
            tensor.requires_grad_(entries["requires_grad"])
        if tensor.grad is not entries["grad"]:
            tensor.grad = entries["grad"]
        for hooks in hooks_of(tensor):
            _update(hooks, dict(hooks), {key: hooks[key] for key in hooks if key in entries})


class _Opaque(Holder):
    """State that can only be copied out. An equal copy is given as the one of `before`."""

    @property
    def is_searched(self) -> bool:
        return False

    @abstractmethod
    def copy(self) -> Any: ...

    def is_equal(self, first: Any, second: Any) -> bool:
        return bool(first == second)

    def read(self) -> Entries:
        now, before = self.copy(), getattr(self, "before", None)
        return before if before and self.is_equal(now, before[...]) else {...: now}


@final
class Memory(_Opaque):
    """The bytes of a NumPy array."""

    def copy(self) -> bytes:
        return bytes(self.owner.tobytes())

    def write(self, entries: Entries) -> None:
        if len(entries[...]) == self.owner.nbytes:
            self.owner.flat = sys.modules["numpy"].frombuffer(entries[...], self.owner.dtype)


@final
class Randomness(_Opaque):
    """The state of a generator of PyTorch, Python or NumPy."""

    def copy(self) -> Any:
        generator = self.owner
        if isinstance(generator, torch.Generator):
            return generator.get_state()
        if isinstance(generator, random.Random):
            return generator.getstate()
        if hasattr(generator, "bit_generator"):
            return generator.bit_generator.state
        return generator.get_state(legacy=False)

    def is_equal(self, first: Any, second: Any) -> bool:
        if isinstance(first, torch.Tensor):
            return torch.equal(first, second)
        if isinstance(first, dict):
            return all(self.is_equal(first[key], second[key]) for key in first)
        return bool((first == second).all() if hasattr(first, "shape") else first == second)

    def write(self, entries: Entries) -> None:
        generator, state = self.owner, entries[...]
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif hasattr(generator, "bit_generator"):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)
