"""What `twinring prepare` records beside a shard, so that nobody has to say it again."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path

from common.data.tokenizer import BYTES
from common.errors import InputError
from common.files import read_json

RECORD_SUFFIX = ".twinring.json"
TOKENIZER_SUFFIX = ".tokenizer"
MASK_SUFFIX = ".mask"


@dataclass(frozen=True)
class Provenance:
    tokenizer: str  # as the user named it
    tokenizer_digest: str
    vocab_size: int
    bos_id: int | None  # what was put before each document
    eod_id: int | None  # and after it
    tokenizer_copy: str | None = None  # a folder beside the shard
    job: str | None = None  # a digest of the inputs and options
    vocabulary_digest: str | None = None  # of all tokens; `tokenizer_digest` leaves out the added ones
    rows_needed: int | None = None  # of an embedding: for the ordinary tokens, and the added ones that the shard uses
    has_mask: bool | None = None  # conversations: PREFIX.mask has a byte for each token, 1 where it counts
    turn_end_id: int | None = None  # what the chat template ends an answer with
    has_pairs: bool | None = None  # each document is a preference pair, as `common.data.pairs` lays it out

    def loadable_tokenizer(self, shard: Path) -> str:
        """The copy, which needs no network, unless the shard has moved without it."""
        if self.tokenizer == BYTES or not self.tokenizer_copy:
            return self.tokenizer
        copy = shard.absolute().parent / self.tokenizer_copy
        return str(copy) if copy.is_dir() else self.tokenizer

    def require_rows(self, shard: Path, vocab_size: int) -> None:
        if (self.rows_needed or self.vocab_size) > vocab_size:
            raise InputError(
                f"{shard} was made with tokenizer {self.tokenizer}, which has {self.vocab_size} tokens, but "
                f"model.vocab_size={vocab_size}; raise that, or prepare the data with the model's tokenizer"
            )

    def checked_eod_id(self, shard: Path, given: int | None) -> int | None:
        if None not in (given, self.eod_id) and given != self.eod_id:
            raise InputError(
                f"data.eod_id={given}, but documents in {shard} end with {self.eod_id}; give --data.eod_id=auto"
            )
        return self.eod_id if given is None else given


def read_provenance(shard: Path) -> Provenance | None:
    path = shard.with_suffix(RECORD_SUFFIX)
    if not path.is_file():
        return None
    record = read_json(path, limit_mb=1)
    for field in fields(Provenance):
        if not isinstance(record.get(field.name), field.type):  # type: ignore[arg-type]
            raise InputError(f"{path} has no valid {field.name}; restore it, or delete it to use the shard without")
    return Provenance(**{field.name: record.get(field.name) for field in fields(Provenance)})  # type: ignore[arg-type]


def common_provenance(provenances: Iterable[tuple[Path, Provenance | None]]) -> tuple[Path, Provenance] | None:
    """The first shard that has a record, once it is clear that the others agree with it."""
    known = [(path, provenance) for path, provenance in provenances if provenance]
    if not known:
        return None
    first_path, first = known[0]
    for path, provenance in known:
        if (provenance.tokenizer_digest, provenance.eod_id) != (first.tokenizer_digest, first.eod_id):
            raise InputError(
                f"{first_path} was made with tokenizer {first.tokenizer} and end of document {first.eod_id}, but "
                f"{path} with {provenance.tokenizer} and {provenance.eod_id}; "
                "prepare both with the same --tokenizer and --eod"
            )
    return max(known, key=lambda pair: pair[1].vocab_size)  # added tokens may make one a superset of the others
