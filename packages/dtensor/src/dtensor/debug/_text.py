"""Users' text, made safe to show."""

import unicodedata


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that no terminal obeys them."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)
