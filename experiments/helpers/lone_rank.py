"""One rank's share of a ring's work, on one device and with nothing sent.

The keys that arrive are the rank's own with their heads reversed, so that no compiler finds work to skip. The speed
and memory are a real rank's, less the transfers and with the optimizer unsharded. The gradients mean nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

from common.config.schema import Config
from common.errors import InputError
from common.mesh.layout import Layout
from common.step.backend import Backend, Engine, Setup


def on_one_rank(config: Config) -> Config:
    """What the process starts from."""
    if config.parallel.cp < 2 or config.parallel.cp_mode != "ring":
        raise InputError("a lone rank is one of a ring; give parallel.cp of 2 or more, and parallel.cp_mode=ring")
    return replace(config, parallel=replace(config.parallel, dp=1, cp=1, sharding="none", shard_size=None))


def start_lone_rank(engine: Engine, alone: Setup, cp: int) -> Backend:
    config = replace(alone.config, parallel=replace(alone.config.parallel, cp=cp))
    stand_ins = {"torch": _in_torch, "jax": _in_jax}[engine.name](alone)
    with ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            patches.enter_context(patch(name, stand_in))
        return engine.start(replace(alone, config=config, layout=Layout.of(config)))


def _in_torch(alone: Setup) -> dict[str, Any]:
    from torch import Tensor

    from torch_impl.parallel.group import Group
    from torch_impl.parallel.mesh import join

    class Mirror(Group):
        def shift(self, tensors: Sequence[Tensor], name: str, hop: int, into: Any = None) -> Callable[[], list[Tensor]]:
            received = [x.flip(-2) for x in tensors]
            return lambda: received

        def trade(self, outgoing: Any, incoming: Any, name: str, hop: int) -> Callable[[], None]:
            for message, mine in zip(incoming.values(), outgoing.values(), strict=False):
                message.copy_(mine.flip(-2))
            for message in list(incoming.values())[len(outgoing) :]:
                message.zero_()
            return lambda: None

    return {
        "torch_impl.backend.join": lambda _: replace(join(alone), ring=Mirror("ring", [0], 0, None, alone.progress))
    }


def _in_jax(alone: Setup) -> dict[str, Any]:
    import jax

    from jax_impl.attention.transport import Transport
    from jax_impl.parallel.mesh import join

    @dataclass(frozen=True)
    class Mirror(Transport):
        def shift(self, arrays: Any, name: str, hop: jax.Array | int) -> Any:
            return jax.tree.map(lambda x: jax.numpy.flip(x, -2), arrays)

        def send(self, arrays: Any, moves: Any, name: str, hop: int) -> Any:
            return self.shift(arrays, name, hop)

    return {"jax_impl.parallel.mesh.join": lambda _: join(alone), "jax_impl.backend.Transport": Mirror}
