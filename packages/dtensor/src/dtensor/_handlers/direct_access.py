"""Methods in which PyTorch reaches a tensor's memory with no operator. A wrapper has none."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._handlers.values import whole_value
from dtensor._runtime.sharded import Sharded
from dtensor._torch import asking_subclasses


class DirectAccess(Sharded):
    """A base of `DTensor`."""

    def tolist(self) -> Any:
        """The global values as nested lists, on every rank of the mesh.

        Raises:
            ShardingError: This rank is not in the mesh.
        """
        return whole_value(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the global values as a NumPy array, on every rank of the mesh.

        Args:
            force: Also convert a tensor that requires a gradient, or is not on the CPU.

        Raises:
            ShardingError: This rank is not in the mesh.
        """
        whole = whole_value(self).clone()
        return whole.requires_grad_(self.requires_grad).numpy(force=force)

    def storage(self) -> NoReturn:
        """Refuse, since no rank has a DTensor's memory. safetensors asks for it to save one.

        Raises:
            ShardingError: Always.
        """
        raise ShardingError(
            "A DTensor has no storage to read or save. To save a sharded model, call "
            "dtensor.checkpoint.save_safetensors(model, folder) on every rank. For one tensor, "
            "take full_tensor() or to_local()."
        )

    # `torch.tensor([x])` reads its items with these.

    def __float__(self) -> float:
        with asking_subclasses():
            return super().__float__()

    def __complex__(self) -> complex:
        with asking_subclasses():
            return super().__complex__()

    def __index__(self) -> int:
        with asking_subclasses():
            return super().__index__()

    def __format__(self, spec: str) -> str:
        # One rank alone may print, so only a format that needs the number communicates.
        stale = self._mirror is not None and self._mirror.is_stale
        at_hand = self._layout.is_replicated and self._local_tensor.ndim == 0 and not stale
        is_number = self.ndim == 0 and not self.is_meta and (spec or at_hand)
        return format(self.item() if is_number else repr(self), spec)

    def apply_(self, callable: Callable[..., Any]) -> Self:
        """Replace each element by a function of it. Every rank does so for the whole tensor.

        Args:
            callable: From a number to a number.
        """
        return self._overwrite(lambda whole: whole.apply_(callable))

    def map_(self, other: Tensor, callable: Callable[..., Any]) -> Self:
        """`apply_` with a second operand.

        Args:
            other: A tensor that broadcasts to this one.
            callable: From an element of each to a number.
        """
        return self._overwrite(lambda whole: whole.map_(whole_value(other), callable))

    def map2_(self, x: Tensor, y: Tensor, callable: Callable[..., Any]) -> Self:
        """`apply_` with two more operands.

        Args:
            x: A tensor that broadcasts to this one.
            y: Another.
            callable: From an element of each of the three to a number.
        """
        return self._overwrite(lambda whole: whole.map2_(whole_value(x), whole_value(y), callable))

    def _overwrite(self, change: Callable[[Tensor], Tensor]) -> Self:
        self.copy_(change(whole_value(self).clone().requires_grad_(self.requires_grad)))
        return self

    def tensor_split(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """As on a plain tensor. The indices may be a DTensor too.

        Args:
            *args: The number of pieces or the indices to cut at, and then `dim`.
            **kwargs: The same, by name.
        """
        return super().tensor_split(*args, **kwargs)

    def share_memory_(self) -> Self:
        """Move this rank's part to shared memory."""
        self._local_tensor.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Whether this rank's part is in shared memory."""
        return bool(self._local_tensor.is_shared())

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise ShardingError(
            "A DTensor has no single piece of memory to export. Pass the result of to_local() or "
            "of full_tensor()."
        )
