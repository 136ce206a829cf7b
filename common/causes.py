"""Whether a framework's error comes from memory, from the transport between ranks, or from this rank itself."""

import re
from enum import Enum, auto

from common.errors import Fault, InputError


class Cause(Enum):
    MEMORY = auto()
    TRANSPORT = auto()  # most often only the echo of another rank's fault
    OWN = auto()


_BY_TYPE_OR_CODE = {
    **dict.fromkeys(("MemoryError", "OutOfMemoryError", "RESOURCE_EXHAUSTED"), Cause.MEMORY),
    **dict.fromkeys(("ConnectionError", "DistError", "UNAVAILABLE", "DEADLINE_EXCEEDED"), Cause.TRANSPORT),
}
MEMORY_WORDS = re.compile(r"out of memory|RESOURCE_EXHAUSTED|can't allocate memory")
_TRANSPORT_WORDS = re.compile(r"gloo|nccl|connection|socket|broken pipe|coordinat|UNAVAILABLE", re.IGNORECASE)


def cause_of(error: BaseException) -> Cause:
    """Sorts a framework's error, by the names of its types since `common` imports no framework.

    torch has types for a GPU's memory and for NCCL, and XLA has status codes. But gloo, torch's CPU allocator and XLA's
    collectives raise a bare error, and only their words tell. This is the one place that reads them.
    """
    names = [kind.__name__ for kind in type(error).__mro__] + [getattr(error, "error_code_string", "")]
    if cause := next(filter(None, map(_BY_TYPE_OR_CODE.get, names)), None):
        return cause
    if isinstance(error, InputError | Fault | OSError):  # these may quote a user's paths
        return Cause.OWN
    if MEMORY_WORDS.search(str(error)):
        return Cause.MEMORY
    return Cause.TRANSPORT if _TRANSPORT_WORDS.search(str(error)) else Cause.OWN
