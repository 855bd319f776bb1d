"""A flat program as one Python function with no loop. Only names of our own enter its text."""

import keyword
from collections.abc import Callable, Sequence
from typing import Any, final

from torch import Tensor

from proxy_trace._checks import same_value
from proxy_trace._errors import TraceError
from proxy_trace._flat.passes import laid_out
from proxy_trace._flat.program import Buffer, Flat, Step, View, tensor_of
from proxy_trace._torch import direct_call
from subclass_core._internals import Operator

Runner = Callable[[Sequence[Tensor]], list[Tensor] | str]
"""From the arguments' tensors to the outputs; or else to why it has done nothing."""


def runner_of(flat: Flat) -> Runner:
    writer = _Writer()
    last = {view.buffer: step for step in flat.steps for view in step.reads}
    escaping = {view.buffer for view in flat.outputs}
    first_seen = next((step for step in flat.steps if step.is_seen), None)
    for step in flat.steps:
        if step is first_seen:
            writer.give_up_on_errors()
        writer.add(step, lambda buffer: buffer in last or buffer in escaping)
        done = {v.buffer for v in step.reads if last[v.buffer] is step and v.buffer not in escaping}
        writer.release(done)
    if first_seen is None:
        writer.give_up_on_errors()
    writer.finish(flat.outputs)
    body = "".join(f"    {line}\n" for line in writer.lines)
    exec(compile(f"def replay(given):\n{body}", "<captured step>", "exec"), writer.names)
    runner: Runner = writer.names.pop("replay")  # It would keep its own globals alive.
    return runner


@final
class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"same_value": same_value, "fitted": _fitted}
        self.names["__name__"] = __name__  # An error then names the caller's line.
        self._variables: dict[Buffer, str] = {}

    def add(self, step: Step, is_used: Callable[[Buffer], bool]) -> None:
        words = [self._text(value) for value in step.args]
        for name, value in step.kwargs.items():
            text = self._text(value)
            words.append(f"**{{{name!r}: {text}}}" if keyword.iskeyword(name) else f"{name}={text}")
        call = f"{self._constant(direct_call(step.op))}({', '.join(words)})"
        if step.check is not None:
            expected = self._constant(step.check.expected)
            reason = self._constant(f"The value that it reads at {step.check.where} has changed.")
            self.lines.append(f"if not same_value({call}, {expected}): return {reason}")
            return
        used = [buffer for buffer in step.made if is_used(buffer)]
        for buffer in used:
            self._variables[buffer] = f"t{len(self._variables)}"
        if not used:
            self.lines.append(call)
        elif isinstance(step.results, list):
            names = (self._variables[b] if b in used else "_" for b in step.results)
            self.lines.append(f"[{', '.join(names)}] = {call}")
        else:
            self.lines.append(f"{self._variables[used[0]]} = {call}")
        for buffer in used:
            self._verify(step, buffer)

    def give_up_on_errors(self) -> None:
        """In the lines so far. The function itself then raises the error, or handles it."""
        if self.lines:
            reason = self._constant("An operator has raised an error.")
            body = [f"    {line}" for line in self.lines]
            self.lines = ["try:", *body, f"except Exception: return {reason}"]

    def release(self, buffers: set[Buffer]) -> None:
        if names := sorted(self._variables[b] for b in buffers if b in self._variables):
            self.lines.append(f"del {', '.join(names)}")

    def finish(self, outputs: list[View]) -> None:
        """Each output is a tensor of its own, and none requires grad."""
        words: list[str] = []
        for view in outputs:
            name = self._variables.get(view.buffer)
            is_itself = name and name not in words and view == view.buffer.whole
            words.append(name if name and is_itself else f"{self._text(view)}.detach()")
        self.lines.append(f"return [{', '.join(words)}]")

    def _verify(self, step: Step, buffer: Buffer) -> None:
        """Another back end may give other strides. Kernels and views count on the shape."""
        if not isinstance(step.op, Operator):
            return
        name, known = self._variables[buffer], self._constant(buffer)
        differs = f"{name}.shape != {buffer.size}"
        if sum(size > 1 for size in buffer.size) > 1:
            differs += f" or {name}.stride() != {buffer.stride}"
        line = f"{name} = fitted({name}, {known}, {self._constant(step.op)})"
        self.lines.append(line if step.is_opaque else f"if {differs}: {line}")

    def _text(self, value: Any) -> str:
        if type(value) is View:
            return self._tensor(value)
        if isinstance(value, list | tuple) and not all(type(item) is int for item in value):
            return f"[{', '.join(map(self._text, value))}]"
        return self._constant(value)

    def _tensor(self, view: View) -> str:
        buffer = view.buffer
        if buffer.value is not None:
            return self._constant(tensor_of(view))
        name = self._variables[buffer] if buffer.argument is None else f"given[{buffer.argument}]"
        if view == buffer.whole:
            return name
        offset = f", {name}.storage_offset() + {view.offset}" if view.offset else ""
        return f"{name}.as_strided({view.size}, {view.stride}{offset})"

    def _constant(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name


def _fitted(tensor: Tensor, buffer: Buffer, op: Any) -> Tensor:
    if (tensor.shape, tensor.dtype, tensor.device) != (buffer.size, buffer.dtype, buffer.device):
        raise TraceError(
            f"{op} gave {buffer.dtype}{list(buffer.size)} when the step was captured, but now "
            f"gives {tensor.dtype}{list(tensor.shape)} for operands of the same shapes. Define "
            "it with the tag torch.Tag.dynamic_output_shape."
        )
    return laid_out(tensor, buffer)
