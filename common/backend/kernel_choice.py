"""Picks one attention kernel for all ranks."""

from collections.abc import Callable, Sequence

from common.backend.interface import Setup
from common.cluster.peers import AgreedError
from common.context.kernel_check import RunCase, cases_for, check_kernel

LAST_RESORT = "tiled"


class Unavailable(Exception):
    """A kernel's package is not installed, or the kernel does not serve this device, type or mask."""


class KernelAbsent(AgreedError):
    """The kernel that was asked for by name is not here, as against here and wrong."""


def choose_kernel(
    setup: Setup, names: Sequence[str], dtype: str, run: RunCase, time: Callable[[str], float] | None
) -> str:
    """`auto` falls back loudly; a kernel asked for by name never does. `time` runs one at the run's real shape."""
    config, peers = setup.config, setup.peers
    asked = config.speed.attention
    if asked != "auto" and asked not in names:
        raise AgreedError(f"speed.attention={asked} is not a kernel of this backend; use auto, {', '.join(names)}")
    cases = cases_for(config)
    passed: list[str] = []
    problems = {}
    for name in names if asked == "auto" else [asked]:
        if name == LAST_RESORT and passed:
            continue
        problem = None
        is_wrong = False
        try:
            for case in cases:
                check_kernel(run, name, case, dtype)
        except Unavailable as reason:
            problem = str(reason)
        except Exception as error:
            problem = f"failed its check on {peers.describe([peers.rank])}: {type(error).__name__}: {error}"[:500]
            is_wrong = True
        findings = [found for found in peers.gather(f"kernel {name}", [is_wrong, problem]) if found[1]]
        if not findings:
            passed.append(name)
            continue
        is_wrong, problems[name] = max(findings, key=lambda found: found[0])
        if asked == "auto" and is_wrong:
            setup.warn(f"attention kernel {name} {problems[name]}; trying the others")
    reasons = "; ".join(f"{name} {problem}" for name, problem in problems.items())
    if not passed:
        remedy = "check the installation" if asked == "auto" else "use speed.attention=auto"
        kind = AgreedError if asked == "auto" or is_wrong else KernelAbsent
        raise kind(f"speed.attention={asked} cannot run here: {reasons}; {remedy}")
    if passed == [LAST_RESORT] and asked == "auto" and dtype == "bfloat16" and setup.config.run.device != "cpu":
        setup.warn(f"attention uses the {LAST_RESORT} kernel, which is slow on a GPU: {reasons}")
    if setup.earlier_kernel in passed:
        return setup.earlier_kernel
    if len(passed) == 1 or time is None:
        return passed[0]
    # The ring moves at the pace of its slowest rank.
    return min(passed, key=lambda name: max(peers.gather(f"the speed of {name}", time(name))))
