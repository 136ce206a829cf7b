"""Grammar for messages."""


def count_of(number: float, noun: str, form: str = "") -> str:
    """`1 step`, `2 steps`. `form` formats the number, and the noun agrees with what is then shown."""
    shown = format(number, form)
    if shown == "1":
        return f"1 {noun}"
    if noun.endswith("ry"):
        return f"{shown} {noun[:-1]}ies"
    return f"{shown} {noun}{'es' if noun.endswith(('ss', 'batch')) else 's'}"
