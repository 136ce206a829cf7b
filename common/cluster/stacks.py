"""What this process's threads are doing. No source is read, because its file system may be what hangs."""

import sys
import threading
import traceback

_WORKERS = ("MainThread", "prefetch", "save")


def main_thread_files() -> list[str]:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]


def thread_stacks() -> dict[str, str]:
    """Of the threads that train, read and save, by name. The innermost call comes last."""
    frames, stacks = sys._current_frames(), {}
    for thread in threading.enumerate():
        if thread.name in _WORKERS and thread.ident in frames:
            calls = [(frame.f_code, line) for frame, line in traceback.walk_stack(frames[thread.ident])]
            stacks[thread.name] = "\n".join(
                f"  {code.co_filename}:{line} in {code.co_qualname}" for code, line in reversed(calls)
            )
    return stacks
