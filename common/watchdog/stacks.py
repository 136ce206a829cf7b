"""What this process's threads are doing. No source is read, because its file system may be what hangs."""

import gc
import sys
import threading
import traceback
from types import CodeType

_WORKERS = ("MainThread", "prefetch", "save")


def main_thread_files() -> list[str]:
    return [code.co_filename for code, _ in _calls(threading.main_thread())]


def thread_stacks() -> dict[str, str]:
    """Of the threads that train, read and save, by name. The innermost call comes last."""
    return {
        thread.name: "\n".join(f"  {code.co_filename}:{line} in {code.co_qualname}" for code, line in _calls(thread))
        for thread in threading.enumerate()
        if thread.name in _WORKERS
    }


def _calls(thread: threading.Thread) -> list[tuple[CodeType, int]]:
    # Python 3.11 may collect garbage while it makes a frame's object. The other thread can then run on and free that
    # frame, which crashes the process.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        innermost = sys._current_frames().get(thread.ident or 0)
        return [(frame.f_code, line) for frame, line in traceback.walk_stack(innermost)][::-1] if innermost else []
    finally:
        if was_collecting:
            gc.enable()
