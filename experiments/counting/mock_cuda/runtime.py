"""Reads the mock's counters, in a process that runs over it."""

import ctypes

_PROCESS = ctypes.CDLL(None)


def is_loaded() -> bool:
    return hasattr(_PROCESS, "mock_cuda_launches")


def counter(name: str) -> int:
    """One of those at the top of runtime.cc."""
    return ctypes.c_long.in_dll(_PROCESS, f"mock_cuda_{name}").value


def nccl_log() -> str:
    """Every call so far, a line each."""
    _PROCESS.mock_cuda_nccl_log.restype = ctypes.c_char_p
    return _PROCESS.mock_cuda_nccl_log().decode()
