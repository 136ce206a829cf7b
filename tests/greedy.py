"""python -m tests.greedy BACKEND MODEL PROMPTS FLAGS: continues the prompts in one batch, into MODEL/greedy.json."""

import json
import sys
from pathlib import Path

from common.backend.choice import engine_of
from common.backend.decoding import greedy
from common.checkpoints.trained import Trained
from common.cluster.entry import exit_after
from common.config.build import assemble
from common.config.keys import parse_settings
from common.tools.standalone import on_every_rank


def run(backend, model, prompts, *flags):
    engine, trained, prompts = engine_of(backend), Trained.open(model, None, False), json.loads(prompts)
    asked = parse_settings(dict(flag.removeprefix("--").split("=") for flag in flags))
    config = assemble(trained.settings(asked) | asked | {"parallel.dp": 1, "train.freeze": ("*",)})

    def work(setup):
        started = engine.start(setup)
        started.load(trained.weights(setup.peers), 0)
        outputs = greedy(started, prompts, max(map(len, prompts)), 8, ())
        setup.peers.from_first("the outputs", lambda: Path(model, "greedy.json").write_text(json.dumps(outputs)))
        started.close()

    return on_every_rank(engine, config, work)


if __name__ == "__main__":
    exit_after(lambda: run(*sys.argv[1:]))
