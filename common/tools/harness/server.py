"""The ranks behind `twinring.lm_eval.TwinringLM`. A line of standard input is a request, and its end is theirs."""

import json
import os
import sys
from collections.abc import Sequence
from functools import partial

from common.caller import tell_caller
from common.checkpoints.manifest import json_digest
from common.checkpoints.trained import Trained
from common.cluster.entry import told_by_first_rank
from common.cluster.job import find_job
from common.cluster.peers import AgreedError
from common.config.flags import ToolParser
from common.config.schema import Config
from common.errors import Fault
from common.step.backend import Engine, Setup
from common.tools.evaluation.stored_model import (
    KEYS_THAT_APPLY,
    add_model_flags,
    longest_text,
    open_model,
    start_frozen,
    without_steps,
)
from common.tools.harness.requests import Answerer, Subject
from common.tools.standalone import at_any_length, on_every_rank


def parse_serving(arguments: Sequence[str]) -> tuple[Trained, Config, Subject]:
    parser = ToolParser("twinring evaluate", None, KEYS_THAT_APPLY)
    add_model_flags(parser)
    options, asked = parser.parse(arguments)
    trained, config = open_model(options, asked)
    subject = Subject.of(trained, config, trained.tokenizer(options.tokenizer), longest_text(trained, config, asked))
    return trained, without_steps(at_any_length(config)), subject


def run(engine: Engine, arguments: list[str]) -> int:
    with told_by_first_rank(find_job(os.environ)):
        trained, config, subject = parse_serving(arguments)
    return on_every_rank(engine, config, partial(_on_rank, engine, trained, subject), reads_input=True)


def _on_rank(engine: Engine, trained: Trained, subject: Subject, setup: Setup) -> None:
    """Under a launcher, each process has a caller of its own. Of the ranks that a caller starts, the first has it."""
    peers, read = setup.peers, trained.weights(setup.peers)
    backend = start_frozen(engine, setup)
    peers.agree("the load", lambda: backend.load(read, 0))
    answer = Answerer(backend, setup, subject)
    tell_caller("ready", True)
    while True:
        patience_s, peers.patience_s = peers.patience_s, None  # the caller may take any time
        line = sys.stdin.buffer.readline()
        request = json.loads(line) if line.endswith(b"\n") else None
        digests = set(filter(None, peers.gather("the request's digest", request and json_digest(request))))
        peers.patience_s = patience_s
        if len(digests) > 1:
            raise AgreedError("the processes of this job ask the model different things; make the same calls in each")
        if (agreed := peers.gather("a request", None if peers.rank else request)[0]) is None:
            break
        answers = answer(agreed)
        if request and not tell_caller("answers", answers):
            raise Fault("cannot write the answers under TMPDIR; free some space")
    backend.close()
