from torch import Tensor

is_amd: int
has_avx2: int
has_threads: int

def choose(instruction_set: str, /) -> bool: ...
def run(words: bytes, /, *tensors: Tensor) -> None: ...
def times_vector(
    kind: int,
    row: int,
    matrix: int,
    strides: tuple[int, ...],
    bias: int,
    result: int,
    depth: int,
    columns: int,
    /,
) -> None: ...
def times_matrix(
    left: int,
    left_strides: tuple[int, ...],
    right: int,
    right_strides: tuple[int, ...],
    result: int,
    rows: int,
    depth: int,
    columns: int,
    /,
) -> None: ...
