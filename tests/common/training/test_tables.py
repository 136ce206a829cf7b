from common.training.tables import Table, read_rows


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
