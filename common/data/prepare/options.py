"""What a preparation is asked to do, and its limits."""

from dataclasses import dataclass, field
from pathlib import Path

MAX_NESTING = 100
MAX_WORKERS = 1024
MAX_RECORD_MB = 1024  # the most that --max_record_mb may be: Megatron stores a length in 31 bits


@dataclass(frozen=True)
class Reading:
    """How files become texts."""

    text_field: str = "text"
    format: str = "auto"  # or json, text; Parquet is always known by its content
    encoding: str | None = None  # None: UTF-8, or what the first bytes show
    split: str = "file"  # plain text: or paragraph, line
    separator: str | None = None  # plain text: in place of `split`
    max_record_mb: int = 16
    chat: bool = field(default=False, repr=False)  # the text form names a job, and stays as it was for plain text

    @property
    def max_characters(self) -> int:
        return self.max_record_mb * 2**20

    @property
    def too_long(self) -> str:
        return f"the record is longer than the limit, --max_record_mb={self.max_record_mb}"


@dataclass(frozen=True)
class Request:
    inputs: tuple[str, ...]
    out: Path  # a prefix
    tokenizer: str
    reading: Reading = Reading()
    bos: str = "auto"
    eod: str = "auto"
    literal_specials: bool = False
    val_fraction: float = 0.0
    skip_bad: bool = False
    overwrite: bool = False
    workers: int = 1
    chat_template: str | None = None
