"""The planner's findings in words."""

from common.config.schema import Config
from common.mesh.cards import Card
from common.planning.estimate import SHORT_DOCUMENT, Estimate
from common.planning.timing import FP8_SPEEDUP
from common.planning.transfers import LINK_EFFICIENCY, Transfer
from common.wording import count_of

_PARTS = {
    "optimizer": "master weights and moments",
    "working": "working space",
    "teacher_weights": "teacher's weights",
    "teacher_working": "teacher's states, logits and working space",
    "gaps": "the allocator's gaps",
}
_NAME_WIDTH = 44


def assumptions(card: Card, count: int, backend: str, mfu: float) -> list[str]:
    return [
        f"An estimate for the {backend} backend on {count} x {card.name}. Nothing here is measured.",
        f"It assumes kernels at {mfu:.0%} of {card.peak_flops / 1e12:g} TFLOP/s, {card.usable_bytes / 1e9:.0f} of "
        f"{card.memory_gb:g} GB usable, nodes of {card.per_node},",
        f"and {LINK_EFFICIENCY:.0%} of {card.link_gb_s:g} GB/s within a node and of {card.network_gb_s:g} GB/s across.",
    ]


def describe_layout(found: Estimate, card: Card, budget: float) -> list[str]:
    config, layout, memory = found.config, found.layout, found.memory
    verdict = "fits" if memory.fits(card) else "DOES NOT FIT"
    pinned = [
        f"  pinned in a node's host memory: {found.host_bytes / 1e9:.1f} of {card.host_gb:g} GB"
        + (", DOES NOT FIT" if found.host_bytes > card.pinnable_bytes else ""),
        *_by_part({name: size for name, size in found.pinned._asdict().items() if size}),
    ]
    lines = [
        f"As configured: {layout}, {config.parallel.cp_mode}, {config.parallel.sharding}, "
        f"recompute {config.speed.recompute}",
        f"  memory a card: {memory.total / 1e9:.1f} GB, {verdict}",
        *_by_part(memory.parts),
        *([f"  with the allocator's gaps: {memory.reserved / 1e9:.1f} GB"] if memory.gaps else []),
        *(_by_stage(found) if layout.pp > 1 else []),
        *(pinned if found.host_bytes else []),
        *(f"  {text}" for text in shortfalls(found, card)),
        f"  sent by each card in a step:{'' if found.time.transfers else ' nothing'}",
        *map(_transfer, found.time.transfers),
    ]
    speed = f"{found.tokens_per_s:,.0f} tokens/s; {count_of(found.days(budget), 'day', '.3g')} for {budget:,.0f} tokens"
    if config.precision.fp8_layers:
        speed += f"; assuming that FP8 makes a Linear {FP8_SPEEDUP:g} times as fast"
    if config.data.document_mask and layout.seq_len > SHORT_DOCUMENT:
        lines.append(f"    (under the mask, only the attention of documents of {SHORT_DOCUMENT} counts as cover)")
    lines.append(f"  time: {found.time.total_s:.3g} s a step; {speed}")
    if layout.pp > 1:
        bubble, imbalance = found.time.waiting
        count = layout.micro_batches(config.train)
        lines.append(f"    the pipeline's bubble is {bubble:.1%} of a step, with {count_of(count, 'micro-batch')}")
        lines.append(f"    the slowest stage has {imbalance:.2f} times the mean stage's work")
    if found.time.teacher_s:
        lines.append(f"    the teacher computes for {found.time.teacher_s:.3g} s of each step")
    if found.reference_s:
        lines.append(f"    the reference scores the pairs in {found.reference_days(budget):.3g} of those days")
    return lines


def describe_nearest(found: Estimate, base: Config, card: Card) -> list[str]:
    return [f"The nearest is {found.flags(base)}.", *shortfalls(found, card)]


def shortfalls(found: Estimate, card: Card) -> list[str]:
    """What it is that does not fit, where, and by how much."""
    memory, texts = found.memory, []
    if memory.total > card.usable_bytes:
        texts.append(_shortfall("A card", memory.parts, card.usable_bytes, "that are usable"))
    elif memory.reserved > card.reservable_bytes:
        texts.append(_shortfall("A card", memory._asdict(), card.reservable_bytes, "that can be reserved"))
    if found.host_bytes > card.pinnable_bytes:
        room = f"of its {card.host_gb:,.0f} that may be pinned"
        texts.append(_shortfall("A node's host", found.pinned._asdict(), card.pinnable_bytes, room))
    return texts


def _shortfall(place: str, parts: dict[str, float], limit: float, room: str) -> str:
    largest = sorted((name for name in parts if parts[name] >= 0.05e9), key=lambda name: -parts[name])
    listed = ", ".join(f"{_PARTS.get(name, name)} {parts[name] / 1e9:,.1f}" for name in largest)
    over = sum(parts.values()) - limit
    return f"{place} needs {over / 1e9:,.1f} GB more than the {limit / 1e9:,.0f} {room}: {listed}."


def _by_part(parts: dict[str, float]) -> list[str]:
    return [f"    {_PARTS.get(name, name):<{_NAME_WIDTH}}{size / 1e9:>8.1f} GB" for name, size in parts.items()]


def _by_stage(found: Estimate) -> list[str]:
    totals = {
        f"stage {stage.index}, layers {stage.layers[0]} to {stage.layers[-1]}": memory.total
        for stage, memory in found.stages.items()
    }
    return ["  that is the fullest of the stages:", *_by_part(totals)]


def describe_ranking(ranked: list[Estimate], base: Config, budget: float) -> list[str]:
    lines = [f"  {'GB':>6} {'tokens/s':>11} {'days':>7}  flags"]
    for found in ranked:
        figures = f"{found.memory.total / 1e9:>6.1f} {found.tokens_per_s:>11,.0f} {found.days(budget):>7.3g}"
        lines.append(f"  {figures}  {found.flags(base)}")
    return lines


def _transfer(transfer: Transfer) -> str:
    if not transfer.exposed_s:
        fate = "hidden behind compute"
    else:
        fate = f"{transfer.exposed_s:.3f} s of it exposed" if transfer.cover_s else "exposed"
    return f"    {transfer.name:<{_NAME_WIDTH}}{transfer.sent_bytes / 1e9:>8.1f} GB, {transfer.seconds:.3f} s, {fate}"
