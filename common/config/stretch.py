"""A stretch of RoPE on top of a trained model, which may have one of its own."""

import math

from common.config.keys import Settings
from common.errors import InputError

_STRETCH_KEYS = ("rope.scaling", "rope.factor", "rope.original_context")
_LLAMA3_BEYOND_ITS_FACTOR = 2  # Llama 3.1 stretches 8,192 by 8, and reads 131,072


def check_stretch(source: Settings, asked: Settings, context: int | None, seq_len: int) -> None:
    """Whether the stretch of RoPE that is asked of a trained model does what the user means.

    `source` is the model's own RoPE, under which it reads `context` tokens.
    """
    if not any(name in asked for name in _STRETCH_KEYS):
        return
    before, now = source.get("rope.scaling", "none"), (source | asked).get("rope.scaling", "none")
    if now == "none":
        if asked.get("rope.factor", 1) != 1:
            raise InputError(f"rope.factor={asked['rope.factor']:g} does nothing alone; add --rope.scaling=yarn")
        return
    factor = (source | asked).get("rope.factor", 1)
    if before not in ("none", now) and not all(asked.get(name) for name in _STRETCH_KEYS):
        raise _would_replace(source, now, factor, context, seq_len)
    unit = _tokens_a_factor(source, asked, context)
    needed = max(seq_len, context or 0) if before not in ("none", now) else seq_len
    if unit and round(unit * factor) < needed:
        goal = f"data.seq_len={seq_len}" if needed == seq_len else f"the {needed:,} that the model reads now"
        replaces = f", since it replaces the model's own {source.get('rope.factor', 1):g}" if before == now else ""
        raise InputError(
            f"rope.scaling={now} with rope.factor={factor:g} reaches {round(unit * factor):,} tokens{replaces}, "
            f"which is short of {goal}; use --rope.factor={math.ceil(needed / unit)}"
        )


def _would_replace(source: Settings, kind: str, factor: float, context: int | None, seq_len: int) -> InputError:
    own, own_factor = source["rope.scaling"], source.get("rope.factor", 1)
    unit = _tokens_a_factor(source, {}, context)
    longer = math.ceil(seq_len / unit) if unit and seq_len > unit * own_factor else own_factor * max(2, factor)
    start = f" and start again from {source['rope.original_context']:,} tokens" if own != "linear" else ""
    return InputError(
        f"the model is already stretched by {own} with factor {own_factor:g}, and rope.scaling={kind} would undo that"
        f"{start}; stretch it further with --rope.scaling={own} --rope.factor={longer:g}, or to replace the stretch "
        "give rope.factor and rope.original_context too"
    )


def _tokens_a_factor(source: Settings, asked: Settings, context: int | None) -> float | None:
    """The length that a factor of 1 stands for. None if the model does not say."""
    before, settings = source.get("rope.scaling", "none"), source | asked
    kind, original = settings["rope.scaling"], settings.get("rope.original_context")
    unstretched = context and context / (1 if before == "none" else source.get("rope.factor", 1))
    if kind == "linear":
        return asked.get("rope.original_context") or unstretched
    stated = (original or context or 0) * (_LLAMA3_BEYOND_ITS_FACTOR if kind == "llama3" and before == "none" else 1)
    is_the_models_own = before == kind and original == source.get("rope.original_context")
    return (max(stated, unstretched or 0) if is_the_models_own and kind == "llama3" else stated) or None
