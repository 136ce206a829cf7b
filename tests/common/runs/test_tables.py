import pytest

from common.runs.tables import Table, read_rows


def test_a_rewind_keeps_each_step_once_and_drops_a_cut_line(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text("step,loss\n" + "".join(f"{step},{step / 3}\n" for step in range(20_000)) + "20000,6")
    table = Table(path)
    table.drop_from(3)
    table.append({"step": 3, "loss": 0.1 + 0.2})
    assert [(int(row["step"]), float(row["loss"])) for row in read_rows(path)] == [
        (0, 0),
        (1, 1 / 3),
        (2, 2 / 3),
        (3, 0.1 + 0.2),
    ]


def test_a_new_column_keeps_the_earlier_rows(tmp_path):
    table = Table(tmp_path / "metrics.csv")
    table.append({"step": 0, "loss": 2.0})
    table.append({"step": 1, "loss": 1.0, "z_loss": 0.5})
    assert (tmp_path / "metrics.csv").read_text() == "step,loss,z_loss\n0,2.0,\n1,1.0,0.5\n"


SAVED = {
    "with CRLF and a mark": "\ufeffstep,loss\r\n0,2.5\r\n1,1.5\r\n2,9\r\n".encode(),
    "with no last line end": b"step,loss\n0,2.5\n1,1.5",
    "as UTF-16": "step,loss\n0,2.5\n1,1.5\n2,9\n".encode("utf-16"),
    "all in quotes": b'"step","loss"\n"0","2.5"\n"1","1.5"\n"2","9"\n',
    "sorted by loss": b"step,loss\n1,1.5\n0,2.5\n2,9\n",
    "with its columns moved": b"loss,step\n2.5,0\n1.5,1\n9,2\n",
    "with a line of sums": b"step,loss\n0,2.5\n1,1.5\n\nmean,2\n",
    "with notes": b'step,loss,note\n0,2.5,"odd, this"\n1,1.5,\n',
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_that_a_spreadsheet_saved_keeps_its_rows(how, tmp_path):
    path, warnings = tmp_path / "metrics.csv", []
    path.write_bytes(SAVED[how])
    table = Table(path, warnings.append)
    table.drop_from(2)
    table.append({"step": 2, "loss": 0.5})
    assert [(row["step"], row["loss"]) for row in read_rows(path)] == [("0", "2.5"), ("1", "1.5"), ("2", "0.5")]
    copies = [copy.read_bytes() for copy in tmp_path.glob("as_found_*")]
    assert copies == ([] if how in list(SAVED)[:2] else [SAVED[how]]) and len(warnings) == len(copies)
