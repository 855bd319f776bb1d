"""Which rank holds which element: pure functions of metadata, with no communication."""
