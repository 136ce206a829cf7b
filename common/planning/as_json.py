"""The planner's findings for a program to read. A key's name gives its unit."""

import json
from typing import Any

from common.config.schema import Config
from common.mesh.cards import Card
from common.planning.description import shortfalls
from common.planning.estimate import Estimate
from common.planning.plan import Plan
from common.planning.timing import FP8_SPEEDUP
from common.planning.transfers import LINK_EFFICIENCY, Transfer


def plan_as_json(plan: Plan, base: Config, backend: str, card: Card, mfu: float, budget: float) -> str:
    def described(found: Estimate | None) -> dict[str, Any] | None:
        return _layout(found, base, card, budget) if found else None

    findings = {
        "assumptions": {
            "backend": backend,
            "gpu": card.name,
            "gpus": plan.count,
            "per_node": card.per_node,
            "memory_gb": card.memory_gb,
            "usable_gb": card.usable_bytes / 1e9,
            "tflops": card.peak_flops / 1e12,
            "mfu": mfu,
            "link_gb_s": card.link_gb_s,
            "network_gb_s": card.network_gb_s,
            "host_gb": card.host_gb,
            "pinnable_gb": card.pinnable_bytes / 1e9,
            "host_link_gb_s": card.host_link_gb_s,
            "link_efficiency": LINK_EFFICIENCY,
            "fp8_speedup": FP8_SPEEDUP,
            "tokens": budget,
        },
        "configured": described(plan.configured),
        "obstacle": plan.obstacle,
        "layouts": [described(found) for found in plan.ranked],
        "at_a_start": described(plan.at_a_start),
        "nearest": described(plan.nearest),
        "on_more_gpus": described(plan.on_more_cards),
    }
    return json.dumps(findings, indent=2)


def _layout(found: Estimate, base: Config, card: Card, budget: float) -> dict[str, Any]:
    config = found.config
    return {
        "gpus": found.layout.world,
        "dp": found.layout.dp,
        "cp": found.layout.cp,
        "tp": found.layout.tp,
        "ep": found.layout.ep,
        "pp": found.layout.pp,
        "cp_mode": config.parallel.cp_mode,
        "sharding": config.parallel.sharding,
        "recompute": config.speed.recompute,
        "overrides": found.changes(base),
        "flags": found.flags(base).split(),
        "fits": found.fits(card),
        "shortfalls": shortfalls(found, card),
        "memory_gb": found.memory.total / 1e9,
        "memory_parts_gb": {name: size / 1e9 for name, size in found.memory.parts.items()},
        "stages": [
            {"first_layer": stage.layers.start, "layers": len(stage.layers), "memory_gb": memory.total / 1e9}
            for stage, memory in found.stages.items()
        ],
        "reserved_gb": found.memory.reserved / 1e9,
        "host_gb": found.host_bytes / 1e9,
        "host_parts_gb": {name: size / 1e9 for name, size in found.pinned._asdict().items()},
        "transfers": [_transfer(transfer) for transfer in found.time.transfers],
        "step_s": found.time.total_s,
        "bubble": found.time.waiting.bubble,
        "stage_imbalance": found.time.waiting.imbalance,
        "teacher_s": found.time.teacher_s,
        "tokens_per_s": found.tokens_per_s,
        "days": found.days(budget),
        "reference_days": found.reference_days(budget),
    }


def _transfer(transfer: Transfer) -> dict[str, Any]:
    return {
        "name": transfer.name,
        "sent_gb": transfer.sent_bytes / 1e9,
        "total_s": transfer.seconds,
        "exposed_s": transfer.exposed_s,
    }
