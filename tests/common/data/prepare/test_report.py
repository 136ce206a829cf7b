from common.data.prepare.draft import WorkDone
from common.data.prepare.report import ProgressLine, say


def progress(bytes_read, documents, tokens):
    return WorkDone(
        bytes_read=bytes_read, sizes=WorkDone().sizes | {"train.bin": 2 * tokens, "train.lengths": 4 * documents}
    )


def test_rate_and_time_left_count_only_the_work_since_the_resume():
    shown = ProgressLine(1000, start=progress(400, 10, 40_000_000), token_bytes=2)
    assert shown.line(progress(500, 12, 70_000_000), elapsed_s=20) == (
        "50.0%  12 documents  70,000,000 tokens  1.50M/s  0:01:40 left"
    )


def test_a_file_name_cannot_drive_the_terminal(capsys):
    say("é\x1b[2J\x9b")
    assert capsys.readouterr().out == "é\\x1b[2J\\x9b\n"
