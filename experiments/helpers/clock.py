"""Times a job's steps, whoever owns its loop."""

import time

import psutil

from experiments.helpers.lockstep import Lockstep

LEARNING_RATE = 1e-4  # of every timed step


class Clock:
    """With a `lockstep`, a step first waits for its turn. Only the rank that `speaks` ends the turn."""

    def __init__(self, lockstep: Lockstep | None = None, speaks: bool = True) -> None:
        self._lockstep, self._speaks = lockstep, speaks
        self.seconds: list[float] = []
        self.first_step_s = 0.0  # from the start of the process to the end of that step

    def wait_for_turn(self) -> None:
        if self._lockstep:
            self._lockstep.wait(len(self.seconds))

    def start(self) -> None:
        self.wait_for_turn()
        self._started = time.perf_counter()

    def stop(self) -> None:
        self.seconds.append(time.perf_counter() - self._started)
        self.first_step_s = self.first_step_s or time.time() - psutil.Process().create_time()
        if self._lockstep and self._speaks:
            self._lockstep.record(len(self.seconds))
