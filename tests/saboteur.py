"""`python -m tests.saboteur FAULT MODULE ARGUMENTS` runs a real command with one fault put into it."""

import importlib
import os
import runpy
import signal
import socket
import sys
import threading
import time

import numpy as np

from common.data.loader import Loader
from common.training.batches import RunBatches

STEP = 2
POISON = 271
forever = threading.Event().wait


def wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


def backend_class(kind="Backend"):
    name = sys.argv[0].partition("_")[0]
    return getattr(importlib.import_module(f"{name}_impl.{kind.lower()}"), name.rpartition(".")[2].title() + kind)


def before_step(work):
    """`work` gets the run, once its batch is agreed and before its first exchange."""

    def at(original, batches, step):
        batch = original(batches, step)
        if step == STEP:
            work(batches._run)
        return batch

    wrap(RunBatches, "at", at)


def at_step(number, work):
    """`work` runs before that step begins."""

    def at(original, batches, step):
        if step == number:
            work()
        return original(batches, step)

    wrap(RunBatches, "at", at)


def stuck_loader():
    def read_dead_disk(original, loader, step):
        return forever() if step == STEP else original(loader, step)

    wrap(Loader, "batch", read_dead_disk)


def slow_loader():
    wrap(Loader, "batch", lambda original, loader, step: time.sleep(0.25) or original(loader, step))


def stuck_compute():
    def spin(run):
        run.progress.enter("forward")
        forever()

    before_step(spin)


def stuck_with_a_send_posted():
    from torch_impl.attention.blocks import Forward

    def hang():
        Forward.__init__ = lambda *_: forever()  # the ring's own block, which overlaps its first hop

    at_step(STEP, hang)


def stuck_between_two_passes():
    """In a pipeline, with its neighbours waiting in a send or a receive. In PyTorch it has posted one itself."""
    backend = sys.argv[0].partition("_")[0]
    module, owner, name = (
        ("step", "Programs", "_backward") if backend == "torch" else ("pipeline", "Pipeline", "_trade")
    )
    owner = getattr(importlib.import_module(f"{backend}_impl.{module}"), owner)
    at_step(STEP, lambda: wrap(owner, name, lambda *_: forever()))


def stuck_in_a_jax_pass():
    """As on a device that hangs."""
    from jax_impl.pipeline import _Passes

    at_step(STEP, lambda: wrap(_Passes, "run", lambda *_: forever()))


def frozen_in_an_exchange_of_tp_or_ep():
    """The process stops dead as it is about to post one."""
    from torch_impl.parallel.group import Group

    def post(original, group, *arguments):
        if group.name in ("tp", "ep") and group.progress.step == STEP:
            os.kill(os.getpid(), signal.SIGSTOP)
        return original(group, *arguments)

    wrap(Group, "_post", post)


def other_collective():
    before_step(lambda run: run.peers.gather("something else", None))


def crash():
    before_step(lambda _: 1 / 0)


def slow_save_and_validation():
    def start_save(original, *arguments):
        write = original(*arguments)
        return lambda: time.sleep(2.5) or write()

    wrap(backend_class(), "start_save", start_save)
    wrap(backend_class(), "score", lambda original, *arguments: time.sleep(0.6) or original(*arguments))


def short_transport_timeout():
    import torch_impl.parallel.mesh

    torch_impl.parallel.mesh.transport_timeout_s = lambda _: 8


def stuck_under_short_transport_timeout():
    short_transport_timeout()
    stuck_compute()


def short_wait_for_the_hub():
    import common.hub

    common.hub._REACH_TIMEOUT_S = 0.5


def nan_on_poison():
    """This rank's RoPE table is NaN for any batch that holds the token, and so are its loss and gradients."""

    def train_step(original, backend, batch, lr):
        name = "_cos" if hasattr(backend, "_cos") else "_rope"
        table = getattr(backend, name)
        setattr(backend, name, table * np.float32("nan") if (batch.tokens == POISON).any() else table)
        result = original(backend, batch, lr)
        setattr(backend, name, table)
        return result

    wrap(backend_class(), "train_step", train_step)


def flipped_bit_in_transit():
    def exchange(original, hardware, collective):
        timed = original(hardware, collective)
        timed.result.flat[-1] += collective.cargo == "weights"
        return timed

    wrap(backend_class("Hardware"), "exchange", exchange)


def nothing_new_after_the_first_step():
    """No fault, but a watch on PyTorch: later steps compile nothing, add no hook, and use the same ring buffers."""
    import torch

    from torch_impl.model import Transformer

    seen = {"buffers": set(), "hooks": set()}

    def exchange(original, operations):
        assert [operation.op.__name__ for operation in operations] == ["isend", "irecv"]
        seen["buffers"] |= {operation.tensor.untyped_storage() for operation in operations}
        return original(operations)

    def output_head(original, *arguments):
        head = original(*arguments)
        seen["hooks"].add(len(head.weight_VD._backward_hooks or ()))
        return head

    def train_step(original, *arguments):
        seen["buffers"].clear()
        result = original(*arguments)
        assert max(seen["hooks"]) <= 1 and (not seen.get("warm") or len(seen["buffers"]) == 3), seen
        seen["warm"] = torch.compiler.set_stance("fail_on_recompile")
        return result

    wrap(torch.distributed, "batch_isend_irecv", exchange)
    wrap(Transformer, "output_head", output_head)
    wrap(backend_class(), "train_step", train_step)


def on_own_host():
    socket.gethostname = lambda: f"node{os.environ['RANK']}"


if __name__ == "__main__":
    fault, sys.argv = sys.argv[1], sys.argv[2:]
    globals()[fault]()
    runpy.run_module(sys.argv[0], run_name="__main__")
