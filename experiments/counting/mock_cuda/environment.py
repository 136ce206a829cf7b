"""What a process needs to run over the mock: PyTorch's CUDA build, and the mock's library in front of CUDA's."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from common.backend.devices import compile_cache
from common.errors import InputError
from experiments.counting.targets import Target

_SOURCE = Path(__file__).with_name("runtime.cc")
_LIBRARY = "libcuda.so.1"  # Triton opens the driver by this name
_OF_THE_MOCK = re.compile(r"\b(?:__cuda|cuda[A-Z]|cublas|cudnn|nccl|cu(?!File)[A-Z])\w*")


def mock_environment(target: Target) -> dict[str, str]:
    """This process's variables, and those that put a new one on a mock of the card."""
    folder = _folder()
    with FileLock(folder / "lock"):
        site = _cuda_build(folder)
        library = _library(folder, site)
    chip = target.chip
    facts = {
        "NAME": chip.name,
        "GENERATION": target.generation,
        "CORES": chip.cores,
        "MEMORY_BYTES": int(chip.memory_gb * 1e9),
        "L2_BYTES": int(chip.l2_mib * 2**20),
        "SHARED_BYTES": chip.shared_kib * 2**10,
    }
    return {
        **os.environ,
        **{f"MOCK_CUDA_{name}": str(value) for name, value in facts.items()},
        "LD_PRELOAD": _in_front(library, "LD_PRELOAD"),
        "PYTHONPATH": _in_front(site, "PYTHONPATH") if site.is_relative_to(folder) else os.getenv("PYTHONPATH", ""),
        "CUDA_VISIBLE_DEVICES": "0",
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # or the allocator would ask NVML about the fabric
        # The compilers tune by timings, which here are made up. They must not reach the caches of a real run.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
    }


def _in_front(path: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(path), os.getenv(variable)]))


def _folder() -> Path:
    """One for each release of torch and of Python."""
    if importlib.util.find_spec("torch") is None:
        raise InputError("torch is not installed; in Twinring's checkout run: pip install '.[torch]'")
    folder = compile_cache(None, f"mock-cuda/torch-{_release()}-{sys.implementation.cache_tag}")
    if folder is None or re.search(r"[ :]", str(folder)):  # LD_PRELOAD would split the path there
        raise InputError("the mock GPU needs a folder; set XDG_CACHE_HOME to one with no space or colon in its path")
    return folder


def _release() -> str:
    return importlib.metadata.version("torch").partition("+")[0]


def _cuda_build(folder: Path) -> Path:
    """The folder that holds it: the user's own where that has one, or else a copy of the same release."""
    own = Path(str(importlib.metadata.distribution("torch").locate_file("")))
    if (own / "torch/lib/libtorch_cuda.so").exists() and (own / "nvidia/cu13/include").exists():
        return own
    site = folder / "site"
    if not site.exists():
        print(f"Installing the CUDA build of torch {_release()} in {site}. It takes 4.5 GB.", flush=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            # Three = signs pass over a +cpu build.
            install = ["install", "-qq", "--no-compile", "--target", f"{scratch}/site", f"torch==={_release()}"]
            _run([sys.executable, "-m", "pip", *install], "check that pip can install torch from its index")
            Path(scratch, "site").rename(site)
    return site


def _library(folder: Path, site: Path) -> Path:
    digest = hashlib.sha256(_SOURCE.read_bytes() + bytes(site)).hexdigest()[:12]
    library = folder / f"runtime-{digest}" / _LIBRARY
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = _build(site, Path(scratch))
            library.parent.mkdir(exist_ok=True)
            built.rename(library)
    return library


def _build(site: Path, scratch: Path) -> Path:
    remedy = "install g++ and binutils"
    headers = ("nvidia/cu13/include", "nvidia/cudnn/include", "triton/backends/nvidia/include")
    runtime, others, library = scratch / "runtime.o", scratch / "others.cc", scratch / _LIBRARY
    includes = [f"-isystem{site / name}" for name in headers]
    _run(["g++", "-std=c++17", "-O1", "-fPIC", *includes, "-c", _SOURCE, "-o", runtime], remedy)

    # Whatever else PyTorch and Triton call returns 0, which means success in all four libraries.
    called = _run(["nm", "--dynamic", "--undefined-only", *site.glob("torch/lib/*.so")], remedy)
    called += (site / "triton/backends/nvidia/driver.c").read_text()
    defined = _run(["nm", "--defined-only", runtime], remedy)
    names = set(_OF_THE_MOCK.findall(called)) - set(defined.split())
    others.write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in sorted(names)))
    _run(["g++", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}", "-o", library, runtime, others, "-ldl"], remedy)
    return library


def _run(command: list[str | Path], remedy: str) -> str:
    if shutil.which(command[0]) is None:
        raise InputError(f"the mock GPU needs {command[0]}; {remedy}")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"the mock GPU could not be set up: {done.stderr.strip()[-600:]}; {remedy}")
    return done.stdout
