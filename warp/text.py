"""Makes text from a peer or a file safe to show."""


def printable(text: str) -> str:
    """`text` on one line, with control and direction characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
