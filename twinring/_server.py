"""`python -m twinring._server BACKEND SOURCE ...`: the ranks of a `TwinringLM`."""

import sys

from common.backend.choice import engine_of
from common.cluster.entry import exit_after
from common.tools.harness.server import run

if __name__ == "__main__":
    exit_after(lambda: run(engine_of(sys.argv[1]), sys.argv[2:]))
