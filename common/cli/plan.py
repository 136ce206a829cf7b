"""Estimate memory, traffic and days for a config, and rank the layouts that fit. Other flags are the trainer's."""

import argparse
import math
from dataclasses import replace

from common.config.build import assemble
from common.config.checks import MAX_RANKS, check_config, check_model
from common.config.sources import parse_request
from common.errors import InputError
from common.planning.cards import CARDS, Card
from common.planning.description import assumptions, describe_layout, describe_ranking
from common.planning.search import estimate, fewest_cards, rank_layouts
from common.planning.timing import DEFAULT_MFU

_CARD_FIGURES = {
    "memory_gb": "the card's memory",
    "tflops": "its dense bf16 rate",
    "link_gb_s": "one way, within a node",
    "network_gb_s": "one way and for each card, across nodes",
}


def run(arguments: list[str]) -> None:
    options, rest = _parser().parse_known_args(arguments)
    request = parse_request(rest)
    if not request.settings:
        raise InputError("there is nothing to plan; give --config, as in: twinring plan --config llama_1b_32k --gpus 8")
    base, card, backend = assemble(request.settings), _card(options), options.backend
    check_model(base.model, base.rope)
    count = options.gpus or (base.parallel.dp or 1) * base.parallel.cp
    if count > MAX_RANKS or options.mfu > 1:
        raise InputError(f"--gpus is at most {MAX_RANKS}, and --mfu is a share of at most 1, such as {DEFAULT_MFU}")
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="twinring plan --config NAME_OR_TOML", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--gpu", type=str.lower, choices=CARDS, default="h100", help="the kind of card (%(default)s)")
    add("--gpus", type=whole_number, help="how many; by default parallel.dp x parallel.cp")
    add("--backend", choices=("torch", "jax"), default="torch")
    add("--tokens", type=positive_number, help="the budget, such as 10e9; by default the whole run's")
    add("--mfu", type=positive_number, default=DEFAULT_MFU, help="the kernels' share of the peak rate (%(default)s)")
    add("--per_node", "--per-node", type=whole_number, help="cards in a node (8)")
    for name, meaning in _CARD_FIGURES.items():
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
        add(*spellings, type=positive_number, help=f"{meaning}, in place of the data sheet's")
    return parser


def _card(options: argparse.Namespace) -> Card:
    given = {name: value for name in (*_CARD_FIGURES, "per_node") if (value := getattr(options, name))}
    return replace(CARDS[options.gpu], **given)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def whole_number(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)
