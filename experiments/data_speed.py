"""How fast text becomes shards, and shards become batches: `python -m experiments.data_speed`."""

import itertools
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from common.cluster.cores import granted_cores
from common.cluster.launch import start_python
from common.config.flags import ToolParser
from common.config.schema import DataConfig
from common.data.corpus import open_corpus
from common.data.loader import Cursor, Loader
from common.data.tokenizer import load_tokenizer
from common.errors import InputError, exit_status
from common.files import read_json
from common.wording import count_of
from experiments.helpers.harness import end_family, family_bytes

_DOCUMENT_CHARACTERS = 3000  # about a web page
_BARE_BATCH = 1000  # documents
_TURN_S = 1.0
_BATCH_TOKENS = 524_288
_LOADER_STEPS = 40
_LOADER_TOKENS = 2**27
_VOCAB_SIZE = 50304


def main() -> None:
    parser = ToolParser("python -m experiments.data_speed", __doc__)
    parser.flag("--tokenizer", str, "openai-community/gpt2", "a Hub name, folder or tokenizer.json")
    parser.flag("--corpus", Path, help="JSONL with a text field; default: Python's standard library")
    parser.flag("--megabytes", float, help="of text; default: 75 for each core")
    parser.flag("--repeats", int, 3)
    parser.flag("--only", ("prepare", "memory", "loader"))
    flags = parser.options()
    cores = granted_cores()
    megabytes = flags.megabytes or 75 * cores
    print(f"{count_of(cores, 'core')}, load {os.getloadavg()[0]:.2f}; medians of {flags.repeats} (lowest to highest)")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if flags.only != "loader":
            load_tokenizer(flags.tokenizer).save(folder / "tokenizer")
        if flags.only in (None, "prepare"):
            compare_preparation(folder, write_corpus(folder, flags.corpus, megabytes), cores, flags.repeats)
        if flags.only in (None, "memory"):
            for size in (megabytes / 10, megabytes):
                peak = peak_memory(prepare_arguments(folder, write_corpus(folder, flags.corpus, size), cores))
                print(f"prepare, {size:g} MB of text: peak {peak / 2**20:.0f} MiB over all its processes")
        if flags.only in (None, "loader"):
            measure_loader(folder, flags.repeats)


def documents(corpus: Path | None) -> Iterator[str]:
    if corpus:
        try:
            with corpus.open(encoding="utf-8-sig") as lines:
                yield from (json.loads(line)["text"] for line in lines if line.strip())
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"--corpus {corpus} must be UTF-8 JSONL with a text field ({error!r})") from None
        return
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = module.read_text(encoding="utf-8")
        yield from (text[start : start + _DOCUMENT_CHARACTERS] for start in range(0, len(text), _DOCUMENT_CHARACTERS))


def write_corpus(folder: Path, source: Path | None, megabytes: float) -> Path:
    """That much of the source, repeated if it is shorter."""
    path, written = folder / f"{megabytes}.jsonl", 0
    with path.open("w", encoding="utf-8") as file:
        for text in itertools.cycle(documents(source)):
            file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
            written += len(text.encode())
            if written >= megabytes * 1e6:
                break
    return path


def prepare_arguments(folder: Path, corpus: Path, cores: int) -> list[str]:
    flags = [f"--out={folder / 'out'}", f"--tokenizer={folder / 'tokenizer'}", f"--workers={cores}", "--overwrite"]
    return ["-m", "common", "prepare", str(corpus), *flags]


@contextmanager
def running(arguments: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """A command that must succeed, in a process group of its own."""
    process = start_python(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        yield process
    finally:
        end_family(process)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)


def compare_preparation(folder: Path, corpus: Path, cores: int, repeats: int) -> None:
    """The whole command, start-up included, against the library's fastest call on texts already in memory."""
    os.environ.update(TOKENIZERS_PARALLELISM="true", RAYON_NUM_THREADS=str(cores))
    import tokenizers  # after its threads are set

    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer" / "tokenizer.json"))
    texts = list(documents(corpus))
    batches = itertools.cycle(texts[first : first + _BARE_BATCH] for first in range(0, len(texts), _BARE_BATCH))

    def bare() -> tuple[int, float]:
        batch, started = next(batches), time.perf_counter()
        tokens = sum(map(len, backend.encode_batch_fast(batch, add_special_tokens=False)))
        return tokens, time.perf_counter() - started

    bare()  # its threads and caches are ready before it is timed
    arguments = prepare_arguments(folder, corpus, cores)
    command_s, bare_rates = np.array([in_turns(arguments, bare) for _ in range(repeats)]).T
    tokens = read_json(folder / "out.twinring.json")["tokens"]
    rates = tokens / command_s
    print(f"{count_of(len(texts), 'document', ',')}, {corpus.stat().st_size / 1e6:.0f} MB of JSONL, {tokens:,} tokens")
    print(f"bare encode_batch_fast: {spread(bare_rates / 1e6)} M tokens/s")
    print(f"twinring prepare: {spread(rates / 1e6)} M tokens/s, {spread(rates / bare_rates)} of bare")


def in_turns(arguments: list[str], bare: Callable[[], tuple[int, float]]) -> tuple[float, float]:
    """The command's seconds, and the rate of `bare`, for which it is paused every second so that both meet the same
    machine: a shared one's speed drifts by far more than the gap between the two."""
    command_s, bare_turns = 0.0, []
    with running(arguments) as process:
        while process.returncode is None:
            os.killpg(process.pid, signal.SIGCONT)
            started = time.perf_counter()
            while process.poll() is None and time.perf_counter() - started < _TURN_S:
                time.sleep(0.01)
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGSTOP)
            command_s += time.perf_counter() - started
            bare_turns.append(bare())
    tokens, bare_s = np.sum(bare_turns, axis=0)
    return command_s, tokens / bare_s


def peak_memory(arguments: list[str]) -> int:
    """Resident bytes of a command and its children, sampled twenty times a second."""
    peak = 0
    with running(arguments) as process:
        while process.poll() is None:
            peak = max(peak, family_bytes(process))
            time.sleep(0.05)
    return peak


def measure_loader(folder: Path, repeats: int) -> None:
    """One thread, shuffled, with the files in the page cache."""
    shards = tuple(str(folder / f"shard_{number}.npy") for number in range(4))
    random = np.random.default_rng(0)
    for shard in shards:
        np.save(shard, random.integers(0, 50257, _LOADER_TOKENS // len(shards), np.uint16))
    for seq_len in (2048, 32768):
        plain = DataConfig(train=shards, seq_len=seq_len)
        mixed = DataConfig(train=shards, seq_len=seq_len, weights=(4, 3, 2, 1), document_mask=True, eod_id=50256)
        for name, data in (("one stream", plain), ("4 sources, document mask", mixed)):
            rates = [loader_rate(data, seed) / 1e6 for seed in range(repeats)]
            print(f"loader, seq_len {seq_len}, {name}: {spread(rates, digits=0)} M tokens/s")


def loader_rate(data: DataConfig, seed: int) -> float:
    loader = Loader(open_corpus(data, _VOCAB_SIZE), data, seed, _BATCH_TOKENS, 0, Cursor())
    steps = itertools.count()
    return _LOADER_STEPS * _BATCH_TOKENS / timeit.timeit(lambda: loader.batch(next(steps)), number=_LOADER_STEPS)


def spread(values: list[float] | np.ndarray, digits: int = 2) -> str:
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


if __name__ == "__main__":
    sys.exit(exit_status(main))
