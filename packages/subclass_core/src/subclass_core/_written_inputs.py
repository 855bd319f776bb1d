"""Corrects AOTAutograd's count of the inputs that a graph writes to and returns.

A graph returns a written input that requires a gradient, ahead of its results. AOTAutograd counts
those on the inner tensors, which never require one. Inductor then takes a result for a saved
tensor, and so gives the backward pass wrong strides, or lets it overwrite the wrong buffer.
"""

from subclass_core._torch import joint_trace_counts


def count_written_inputs() -> None:
    """Correct the compiler's count of the subclass inputs that a graph writes to.

    Call it from a `__tensor_unflatten__` that does not call that of `WrapperTensor`. Without it,
    Inductor fails on a graph that writes to a subclass input that requires a gradient. It changes
    only the record of the graph that is being traced, and does nothing at other times.
    """
    if (found := joint_trace_counts()) is None:
        return
    record, written = found
    missing = written - record.num_mutated_inp_runtime_indices
    record.num_mutated_inp_runtime_indices += missing
    record.num_forward_returns += missing
    record.num_forward += missing
