"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that no terminal obeys them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
