def times_vector(matrix: int, vector: int, result: int, rows: int, columns: int, /) -> None: ...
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
