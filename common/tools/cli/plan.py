"""Estimate memory, traffic and days for a config, and rank the layouts that fit. Other flags are the trainer's."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import replace

from common.config.checks import MAX_RANKS
from common.config.flags import ToolParser, parse_request
from common.config.schedule import planned_tokens
from common.config.schema import Config
from common.errors import InputError
from common.mesh.cards import CARDS, Card
from common.model.table import parameters
from common.planning.as_json import plan_as_json
from common.planning.choice import open_keys
from common.planning.description import assumptions, describe_layout, describe_nearest, describe_ranking
from common.planning.plan import Plan, make_plan, with_teacher_by_shape
from common.planning.timing import DEFAULT_MFU
from common.step.backend import BACKENDS
from common.training.console import Console
from common.training.start.find import origin_to_plan
from common.wording import count_of

_CARD_FIGURES = {
    "memory_gb": "the card's memory",
    "tflops": "its dense bf16 rate",
    "link_gb_s": "one way, within a node",
    "network_gb_s": "one way and for each card, across nodes",
    "host_link_gb_s": "one way and for each card, to the host",
    "host_gb": "the memory of a node's host",
}


def run(arguments: list[str]) -> None:
    options, rest = _parser().parse_known(arguments)
    request = with_teacher_by_shape(parse_request(rest))
    if not request.settings:
        raise InputError("there is nothing to plan; give --config, as in: twinring plan --config llama_1b_32k --gpus 8")
    card = _card(options)
    with redirect_stdout(sys.stderr if options.json else sys.stdout):  # a plugin may print
        warn = Console(speaks=True).warn
        origin = origin_to_plan(request, options.backend, warn, options.gpus)
        base = origin.config()
        if "distill.weight" in origin.preset and not base.distill.teacher:
            warn("no teacher is counted; give distill.teacher, or its sizes as distill.model")
        config = origin.leeway.on_ranks(base, options.gpus or base.parallel.ranks)
        free = [] if origin.keeps_layout else open_keys(origin.settings, options.backend)
        plan = make_plan(config, options.backend, card, options.gpus, options.mfu, free)
    budget = options.tokens or planned_tokens(config)
    describe = plan_as_json if options.json else _plan_in_words
    print(describe(plan, base, options.backend, card, options.mfu, budget))


def _plan_in_words(plan: Plan, base: Config, backend: str, card: Card, mfu: float, budget: float) -> str:
    configured = [f"As configured, it cannot run on {count_of(plan.count, 'card')}: {plan.obstacle}"]
    if plan.configured:
        configured = describe_layout(plan.configured, card, budget)
    choices = ["Layouts that fit, the fastest first:", *describe_ranking(plan.ranked, base, budget)]
    if start := plan.at_a_start:
        choices += ["", "A start keeps the keys that are set, and takes the plainest layout within 1% of the best:"]
        choices.append(f"  {start.flags(base)}")
        choices.append(f"  with {start.memory.total / 1e9:.1f} GB a card, at {start.tokens_per_s:,.0f} tokens/s")
    elif plan.ranked:
        choices += ["", "A start keeps the keys that are set, and with those nothing fits; give it the flags of a row."]
    else:
        choices = ["No layout fits.", *(describe_nearest(plan.nearest, base, card) if plan.nearest else [])]
        if larger := plan.on_more_cards:
            choices += [f"On {larger.layout.world} cards:", *describe_ranking([larger], base, budget)]
        else:
            choices.append("No number of these cards is enough; lower data.seq_len or the model's size.")
    size = f"The model has {sum(entry.size for entry in parameters(base.model)):,} parameters."
    parts = ([*assumptions(card, plan.count, backend, mfu), size], configured, choices)
    return "\n\n".join(map("\n".join, parts))


def _parser() -> ToolParser:
    epilog = "Give --config NAME_OR_TOML, and any --section.key=VALUE on top of it."
    parser = ToolParser("twinring plan", __doc__, epilog=epilog)
    parser.flag("--gpu", CARDS, "h100", "the kind of card")
    parser.flag("--backend", BACKENDS, "torch")
    parser.flag("--gpus", int, help="how many; by default dp x cp x tp x pp", above=0, at_most=MAX_RANKS)
    parser.flag("--tokens", float, help="the budget, such as 10e9; by default the whole run's", above=0)
    parser.flag("--mfu", float, DEFAULT_MFU, "the kernels' share of the peak rate", above=0, at_most=1)
    parser.flag("--per_node", int, help="cards in a node (8)", above=0)
    for name, meaning in _CARD_FIGURES.items():
        parser.flag(f"--{name}", float, help=f"{meaning}, in place of the data sheet's", above=0)
    parser.flag("--json", bool, help="print the findings as one JSON object, and nothing else")
    return parser


def _card(options: argparse.Namespace) -> Card:
    given = {name: value for name in (*_CARD_FIGURES, "per_node") if (value := getattr(options, name))}
    return replace(CARDS[options.gpu], **given)
