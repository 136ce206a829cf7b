"""A whole preparation, from the request to the published shards."""

import hashlib
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

from common.data import megatron
from common.data.added_tokens import named_templates
from common.data.chat_template import ChatTemplate
from common.data.prepare import chunks, output, report
from common.data.prepare.draft import Draft, WorkDone, claimed_folder, digest_of
from common.data.prepare.encoding import Encoded, Recipe
from common.data.prepare.inputs import InputFile, find_inputs
from common.data.prepare.records import Reading
from common.data.prepare.report import say
from common.data.prepare.workers import encode_in_order
from common.data.provenance import Provenance
from common.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from common.errors import InputError
from common.files import read_text, user_path
from common.wording import count_of

_SAVE_EVERY_S = 5.0
_RECORDS_TO_FIND_FIELD = 10_000
_ODD_RECORDS, _ODD_SHARE = 20, 0.01  # a file with more of both holds its text elsewhere


@dataclass(frozen=True)
class Preparation:
    inputs: tuple[str, ...]
    out: Path  # a prefix
    tokenizer: str
    reading: Reading
    bos: str = "auto"
    eod: str = "auto"
    literal_specials: bool = False
    val_fraction: float = 0.0
    skip_bad: bool = False
    overwrite: bool = False
    workers: int = 1
    chat_template: str | None = None


def prepare(request: Preparation) -> None:
    files, passed_over = find_inputs(request.inputs)
    tokenizer = load_tokenizer(request.tokenizer)
    if request.chat_template:
        _use_template(request.chat_template, request.tokenizer, tokenizer)
    provenance = _provenance(request, tokenizer)
    say(f"input: {count_of(len(files), 'file', ',')}, {count_of(sum(f.size for f in files), 'byte', ',')}")
    if passed_over:
        first = ", ".join(map(str, passed_over[:5]))
        say(f"other files passed over: {len(passed_over):,} (first: {first}); name a file to have it read")
    say(f"tokenizer: {request.tokenizer}, {tokenizer.vocab_size} tokens")
    if not request.reading.chat:
        say(f"bos: {_spelled(provenance.bos_id, tokenizer)}; eod: {_spelled(provenance.eod_id, tokenizer)}")
    try:
        with claimed_folder(request.out) as folder:
            _prepare_in(folder, request, files, tokenizer, provenance)
    except OSError as error:
        raise InputError(
            f"cannot write {request.out}: {error.strerror}; check the folder and its free space, "
            "and repeat the command, which carries on"
        ) from None


def _provenance(request: Preparation, tokenizer: Tokenizer) -> Provenance:
    """What the shards will say of their tokenizer, and of the tokens around a document."""
    name = request.tokenizer
    if not request.reading.chat and (doubt := _bos_doubt(request, tokenizer)):
        raise InputError(doubt)
    bos_id = _begin_token(request, tokenizer)
    eod_id = _special_id("--eod", request.eod, tokenizer.eod_id, tokenizer)
    if eod_id is None and request.eod.lower() == "auto":
        raise InputError(f"tokenizer {name} names no end token; give --eod TOKEN_OR_ID, or --eod none")
    recorded = str(user_path(name).absolute()) if name != BYTES and user_path(name).exists() else name
    provenance = Provenance(recorded, tokenizer.digest, tokenizer.vocab_size, bos_id, eod_id)
    if request.reading.chat:
        turn_end_id = ChatTemplate(tokenizer, name).turn_end_id if tokenizer.chat_template else None
        provenance = replace(provenance, has_mask=True, turn_end_id=turn_end_id)
    return replace(provenance, vocabulary_digest=tokenizer.vocabulary_digest, rows_needed=tokenizer.ordinary_size)


def _prepare_in(
    folder: Path, request: Preparation, files: list[InputFile], tokenizer: Tokenizer, provenance: Provenance
) -> None:
    recipe, settings = _recipe(request, tokenizer, provenance, folder / output.TOKENIZER_DRAFT)
    provenance = replace(provenance, job=digest_of(settings, files))
    if not request.overwrite and output.was_made_by(request.out, str(provenance.job), folder):
        say(f"{request.out}.bin was already made from these files with these options; nothing to do")
        return
    replaceable = partial(output.replaceable, request.out, request.val_fraction > 0, request.overwrite)
    replaceable()  # before the work, and again after it
    token_bytes = megatron.dtype_for(tokenizer.vocab_size).itemsize
    with closing(Draft(folder, settings, files)) as draft:
        if draft.done.place != chunks.Place():
            say(f"carrying on after {count_of(draft.done.counts.get('records', 0), 'record', ',')}")
        elif draft.had_progress:
            say("starting again: the files or options differ from those of the unfinished preparation")
        _fill(draft, request, files, recipe, token_bytes)
        say(*report.left_out(draft.done))
        if problem := _not_as_asked(request, draft.done):
            draft.forget()
            raise InputError(problem)
        replaced = replaceable()
        output.publish(draft, request.out, replace(provenance, has_pairs=draft.done.has_pairs or None), replaced)
    if gone := [path for path in replaced if path.suffix == ".bin" and not path.exists()]:
        say(f"removed {gone[0]}, the earlier validation split: its documents may now be in training")
    if request.reading.chat:
        say(*report.sample(draft.done, request.out, tokenizer))
    say(*report.written(draft.done, request.out, token_bytes))


def _not_as_asked(request: Preparation, done: WorkDone) -> str | None:
    if not done.documents("train"):
        cause = "lower --val_fraction" if done.documents("val") else "check the files and --text_field"
        return f"{', '.join(request.inputs)[:200]} gave no text to train on; {cause}"
    if request.reading.separator and not done.counts.get("cut"):
        return (
            f"--separator {request.reading.separator!r} cut no file of plain text in two; check its spelling, "
            "or drop it to keep each file or record whole"
        )
    if request.val_fraction and not done.documents("val"):
        return (
            f"none of the {count_of(done.documents('train'), 'document', ',')} fell into the validation split; "
            f"raise --val_fraction={request.val_fraction}, or drop it and give the trainer --data.val_fraction"
        )
    return None


def _recipe(request: Preparation, tokenizer: Tokenizer, provenance: Provenance, copy: Path) -> tuple[Recipe, str]:
    """What the workers follow, and a text that changes whenever their output would."""
    shutil.rmtree(copy, ignore_errors=True)
    tokenizer.save(copy)  # the workers read this, and never ask the Hub
    content = hashlib.sha256((copy / "tokenizer.json").read_bytes()).hexdigest()
    recipe = Recipe(
        content, request.literal_specials, provenance.bos_id, provenance.eod_id, request.reading, request.val_fraction
    )
    loadable = BYTES if request.tokenizer == BYTES else str(copy.absolute())
    settings = f"{recipe} {chunks.CHUNK_SIZE}"
    if request.reading.chat:
        template = (copy / "tokenizer_config.json").read_text()
        today = date.today().isoformat() if "strftime_now" in template else None
        recipe = replace(
            recipe, today=today, tokenizer_name=request.tokenizer, bos_doubt=_bos_doubt(request, tokenizer)
        )
        settings += f" checked chat {template} {today}"  # unlike that of shards whose records were not checked
    return replace(recipe, tokenizer=loadable), settings


def _use_template(choice: str, name: str, tokenizer: Tokenizer) -> None:
    """It becomes the tokenizer's own, so that the export and `generate --chat` use it too."""
    if name == BYTES:
        raise InputError(f"tokenizer {name} cannot keep a chat template; give a model's tokenizer")
    named = named_templates(tokenizer.chat_template)
    if choice not in named and not user_path(choice).is_file():
        raise InputError(f"--chat_template={choice[:200]} is no file, and no template of {name}; give a Jinja file")
    tokenizer.chat_template = named.get(choice) or read_text(user_path(choice), limit_mb=1)


def _fill(draft: Draft, request: Preparation, files: Sequence[InputFile], recipe: Recipe, token_bytes: int) -> None:
    total_bytes = sum(file.size for file in files)
    workers = min(request.workers, total_bytes // chunks.CHUNK_SIZE + 1)  # a worker takes longer to start than a chunk
    pending = chunks.read_chunks(files, request.reading, draft.done.place, request.skip_bad)
    saved_at = time.monotonic()
    try:
        with (
            closing(report.ProgressLine(total_bytes, draft.done, token_bytes)) as progress_line,
            closing(encode_in_order(pending, recipe, workers)) as results,
        ):
            for result in results:
                if not request.skip_bad:
                    _refuse_bad(result, draft.counts_in_file(), request.reading.text_field)
                _refuse_both_kinds(result, draft.done)
                draft.add(result)
                progress_line.update(draft.done)
                if time.monotonic() - saved_at >= _SAVE_EVERY_S:
                    draft.save()
                    saved_at = time.monotonic()
    except BaseException as error:
        with suppress(OSError):  # on a full disk, the last saved record still holds
            draft.save()
            if draft.done.documents("train") and not isinstance(error, OSError):
                say(f"progress is kept in {draft.folder}; the same command carries on from it")
        raise
    draft.save()


def _refuse_bad(result: Encoded, earlier_in_file: Counter[str], text_field: str) -> None:
    """Stop at a broken record, and at a file in which no record has the text field."""
    if result.counts["broken"]:
        raise InputError(f"{result.firsts['broken']}; repair it, or give --skip_bad to skip and count such records")
    in_file = earlier_in_file + result.counts
    seen_enough = not result.following.chunk or in_file["records"] >= _RECORDS_TO_FIND_FIELD
    if seen_enough and 0 < in_file["fieldless"] == in_file["records"]:
        others = f", one of {[name[:40] for name in result.fields]}" if result.fields else ""
        raise InputError(
            f"no record in {result.path} has a field {text_field!r}; "
            f"give --text_field{others}, --chat for conversations, "
            "--format text to take it as it stands, or --skip_bad to pass over such files"
        )
    if seen_enough and in_file["unread"] > max(_ODD_RECORDS, _ODD_SHARE * in_file["records"]):
        raise InputError(
            f"{in_file['unread']:,} of {in_file['records']:,} records in {result.path} "
            f"lack the field {text_field!r}, or hold a list or an object in it; give them a text there, or give "
            "--skip_bad to leave them out"
        )


def _refuse_both_kinds(result: Encoded, done: WorkDone) -> None:
    """Even under --skip_bad: neither kind is broken, and which was meant cannot be told."""
    firsts = result.firsts | done.firsts
    if done.documents("train") + done.documents("val") > done.counts.get("pairs", 0):
        firsts.setdefault("conversations", "an earlier record")
    if "pairs" in firsts and "conversations" in firsts:
        raise InputError(
            f"{firsts['pairs']} is a preference pair, but {firsts['conversations']} is a conversation, and a run "
            "trains on one kind; prepare each kind by itself"
        )


def _bos_doubt(request: Preparation, tokenizer: Tokenizer) -> str | None:
    disputed = tokenizer.disputed_bos_id
    if disputed is None or request.bos.lower() != "auto":
        return None
    return (
        f"the tokenizer_config.json of {request.tokenizer} sets add_bos_token, but its tokenizer.json adds none; "
        f"give --bos {disputed} if the model was trained with it, or --bos none to do as transformers 5 does"
    )


def _begin_token(request: Preparation, tokenizer: Tokenizer) -> int | None:
    choice, disputed = request.bos.lower(), tokenizer.disputed_bos_id
    if choice == "auto" and len(tokenizer.before_text) > 1:
        raise InputError(
            f"tokenizer {request.tokenizer} begins a text with {tokenizer.decode(tokenizer.before_text)!r}, which is "
            "more than one token; spell that at the start of each text, and give --bos none"
        )
    usual = disputed if choice == "true" and disputed is not None else tokenizer.bos_id
    token = _special_id("--bos", request.bos, usual, tokenizer)
    if token is not None and tokenizer.bos_id is None and request.tokenizer != BYTES:
        tokenizer.begin_texts_with(token)
    return token


def _special_id(flag: str, choice: str, usual: int | None, tokenizer: Tokenizer) -> int | None:
    if choice.lower() in ("none", "false"):
        return None
    if choice.lower() == "auto" or (choice.lower() == "true" and usual is not None):
        return usual
    token = int(choice) if choice.isdecimal() and len(choice) < 10 else tokenizer.token_id(choice)
    if token is None or token >= tokenizer.vocab_size:
        raise InputError(
            f"{flag} {choice[:80]} names no token of this tokenizer; "
            f"give auto, none, a token's text or an id below {tokenizer.vocab_size}"
        )
    return token


def _spelled(token: int | None, tokenizer: Tokenizer) -> str:
    return "none" if token is None else f"{token} {tokenizer.decode([token])!r}"
