"""Estimate memory, traffic and days for a config, and rank the layouts that fit. Other flags are the trainer's."""

import argparse
from dataclasses import replace

from common.backend.interface import BACKENDS
from common.config.build import assemble
from common.config.checks import MAX_RANKS, check_config, check_model
from common.config.sources import parse_request
from common.config.tool_flags import ToolParser, value_of
from common.errors import InputError
from common.model.fp8 import require_fp8
from common.planning.cards import CARDS, Card
from common.planning.description import assumptions, describe_layout, describe_ranking
from common.planning.search import estimate, fewest_cards, rank_layouts
from common.planning.timing import DEFAULT_MFU
from common.training.console import Console
from common.training.start.origin import settings_to_plan

_CARD_FIGURES = {
    "memory_gb": "the card's memory",
    "tflops": "its dense bf16 rate",
    "link_gb_s": "one way, within a node",
    "network_gb_s": "one way and for each card, across nodes",
}


def run(arguments: list[str]) -> None:
    options, rest = _parser().parse_known(arguments)
    request = parse_request(rest)
    if not request.settings:
        raise InputError("there is nothing to plan; give --config, as in: twinring plan --config llama_1b_32k --gpus 8")
    card, backend = _card(options), options.backend
    base = assemble(settings_to_plan(request, backend, Console(speaks=True).warn))
    check_model(base.model, base.rope)
    require_fp8(base, card.name, card.capability)
    count = options.gpus or (base.parallel.dp or 1) * base.parallel.cp
    if count > MAX_RANKS:
        raise InputError(f"parallel.dp x parallel.cp is {count}; lower it to at most {MAX_RANKS}")
    budget = options.tokens or base.train.steps * base.train.global_batch_tokens
    config = replace(base, parallel=replace(base.parallel, dp=max(1, count // base.parallel.cp)))
    ranked = rank_layouts(config, backend, card, count, options.mfu)
    try:
        check_config(config)
        if count % base.parallel.cp:
            raise InputError(f"parallel.cp={base.parallel.cp} must divide --gpus={count}; change one")
        configured = describe_layout(estimate(config, backend, card, options.mfu), card, budget)
    except InputError as error:
        if not ranked:
            check_config(base)
        configured = [f"As configured, it cannot run on {count} cards: {error}"]
    if ranked:
        choices = ["Layouts that fit, the fastest first:", *describe_ranking(ranked, base, budget)]
    elif larger := fewest_cards(config, backend, card, count, options.mfu):
        choices = [f"No layout fits. On {larger.layout.world} cards:", *describe_ranking([larger], base, budget)]
    else:
        choices = ["No layout fits, on any number of these cards; lower data.seq_len or the model's size."]
    print("\n\n".join(map("\n".join, (assumptions(card, count, backend, options.mfu), configured, choices))))


def _parser() -> ToolParser:
    parser = ToolParser("twinring plan", __doc__, keys=())
    parser.epilog = "Give --config NAME_OR_TOML, and any --section.key=VALUE on top of it."
    add = parser.add_argument

    def add_number(flag: str, kind: type, meaning: str, default: float | None = None, **bounds: float) -> None:
        add(flag, type=value_of(flag, kind, False, above=0, **bounds), default=default, help=meaning)

    add("--gpu", type=str.lower, choices=CARDS, default="h100", help="the kind of card (%(default)s)")
    add("--backend", choices=BACKENDS, default="torch")
    add_number("--gpus", int, "how many; by default parallel.dp x parallel.cp", at_most=MAX_RANKS)
    add_number("--tokens", float, "the budget, such as 10e9; by default the whole run's")
    add_number("--mfu", float, "the kernels' share of the peak rate (%(default)s)", DEFAULT_MFU, at_most=1)
    add_number("--per_node", int, "cards in a node (8)")
    for name, meaning in _CARD_FIGURES.items():
        add_number(f"--{name}", float, f"{meaning}, in place of the data sheet's")
    return parser


def _card(options: argparse.Namespace) -> Card:
    given = {name: value for name in (*_CARD_FIGURES, "per_node") if (value := getattr(options, name))}
    return replace(CARDS[options.gpu], **given)
