"""Users' text on its way to a terminal."""


def printable(text: object) -> str:
    """Control characters are spelled out, so that a corpus or a file name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
