"""Verdicts on records made as the watchdog makes them, and `twinring diagnose` on the same records as files."""

import json

import pytest

from common.cluster.progress import HOST, SAVE, Progress
from common.errors import InputError
from common.tools.cli.diagnose import diagnosis, run
from common.watchdog.hang_report import describe
from common.watchdog.probe import ANSWERED, MUTE, REFUSED, UNREACHABLE
from common.watchdog.verdict import reach_verdict

WORLD = 4
RING = list(range(WORLD))


def record(rank, progress, probes=None, **extra):
    """Two ranks on each host. `probes` holds the outcomes that are not an answer; False: no witness."""
    fields = {"rank": rank, "world": WORLD, "host": "ab"[rank // 2], **progress.snapshot(), "idle_s": 600}
    if probes is not False:
        fields["probes"] = [(probes or {}).get(other, ANSWERED) for other in RING]
    return json.loads(json.dumps(fields | extra))


def at(phase="forward"):
    progress = Progress()
    progress.enter(phase, 7)
    return progress


def in_ring(rank, hop, posted_ahead=0, has_arrived=True):
    """Hops before `hop` are done. A GPU's host has posted, and asked to wait for, further ones."""
    progress = at()
    for number in range(1, hop + posted_ahead + 1):
        exchange = progress.post(f"keys, hop {number} (of {rank})", RING, "ring", [(rank - 1) % 4, (rank + 1) % 4])
        progress.wait_for(exchange, lambda number=number: number == hop and has_arrived)
        exchange.finish(lambda number=number: number < hop)
    return progress


def waiting_in(name, lane, waits_for=None, phase="forward"):
    progress = at(phase)
    progress.wait_for(progress.post(name, RING, lane, waits_for))
    return progress


def judge(records):
    verdict = reach_verdict({each["rank"]: each for each in records})
    return verdict.kind, verdict.suspect_ranks


@pytest.mark.parametrize("culprit", RING)
@pytest.mark.parametrize(
    ("outcome", "kind"), [(REFUSED, "dead"), (MUTE, "frozen"), (ANSWERED, "frozen"), (UNREACHABLE, "unreachable")]
)
def test_a_rank_that_does_not_testify_is_judged_by_its_port(culprit, outcome, kind):
    records = [record(rank, in_ring(rank, 1), rank != culprit and {culprit: outcome}) for rank in RING]
    assert judge(records) == (kind, [culprit])


def test_an_error_of_its_own_outranks_the_echoes_that_it_causes():
    echo, own = {"error": "gloo: closed", "error_is_echo": True}, {"error": "KeyError", "error_is_echo": False}
    assert judge(record(rank, at(), **(own if rank == 2 else echo)) for rank in RING) == ("failed", [2])


def test_ranks_that_merely_compute_are_not_blamed_for_anothers_failed_exchange():
    echo = {"error": "NCCL error", "error_is_echo": True}
    assert judge(record(rank, at(), **(echo if rank == 3 else {})) for rank in RING) == ("transport", [3])


def test_one_rank_that_none_can_reach_is_the_end_of_the_broken_link():
    cut = {3: dict.fromkeys([0, 1, 2], UNREACHABLE)}
    records = [record(rank, in_ring(rank, 1), cut.get(rank, {3: UNREACHABLE})) for rank in RING]
    assert judge(records) == ("link", [3])


def test_between_two_hosts_the_verdict_takes_no_side_even_if_they_wait_in_different_exchanges():
    cut = [{other: UNREACHABLE for other in RING if other // 2 != rank // 2} for rank in RING]
    verdict = reach_verdict({rank: record(rank, waiting_in(f"sum {rank}", "world"), cut[rank]) for rank in RING})
    assert (verdict.kind, verdict.suspect_ranks) == ("link", RING)
    assert "between ranks 0, 1 on a and ranks 2, 3 on b" in verdict.summary and "cannot say" in verdict.summary


@pytest.mark.parametrize("posted_ahead", [0, 5], ids=["cpu", "gpu"])
def test_a_send_that_never_arrives_names_its_two_ends_though_every_rank_answers(posted_ahead):
    hops = {1: 1, 2: 1, 0: 2, 3: 2}
    assert judge(record(rank, in_ring(rank, hops[rank], posted_ahead)) for rank in RING) == ("transfer", [1, 2])


def test_a_gpu_stuck_in_a_kernel_is_named_though_its_host_has_posted_every_exchange():
    assert judge(record(rank, in_ring(rank, 1, 5, has_arrived=rank != 2)) for rank in RING) == ("stuck", [2])


def test_jaxs_trace_of_the_ring_shows_where_one_program_stopped():
    def traced(rank):
        progress = waiting_in("the step's program", "device")
        for _ in range(5 if rank == 1 else 6):
            progress.post("keys", RING, "ring").finish()
        return progress

    assert judge(record(rank, traced(rank)) for rank in RING) == ("transfer", [1])


@pytest.mark.parametrize(("odd", "suspects"), [([2], [2]), ([0, 1], RING)])
def test_of_ranks_in_different_collectives_only_a_minority_is_blamed(odd, suspects):
    records = [record(rank, waiting_in("all-gather" if rank in odd else "all-reduce", "shard")) for rank in RING]
    assert judge(records) == ("mismatch", suspects)


@pytest.mark.parametrize("place", [at, lambda: waiting_in("the step's program", "device")])
def test_ranks_that_all_look_alike_leave_it_undecided(place):
    assert judge(record(rank, place()) for rank in RING) == ("undecided", [])


def test_a_save_that_never_ends_names_the_rank_that_has_not_written():
    places = [at("save") if rank == 3 else waiting_in("written", SAVE, [3], "save") for rank in RING]
    assert judge(record(rank, places[rank]) for rank in RING) == ("save", [3])


def test_a_run_folder_that_hangs_on_one_host_is_named():
    assert judge(record(rank, at(), folder_hangs=rank > 1) for rank in RING) == ("file system", [2, 3])


def test_the_flight_record_is_shown_where_there_is_one():
    flight = {"entries": [{"profiling_name": "nccl:recv 1<-0", "state": "started"}]}
    records = {rank: record(rank, at(), flight_record=flight if rank == 1 else None) for rank in RING}
    assert "flight record on rank 1: nccl:recv 1<-0 is started" in describe(reach_verdict(records), records)


def save(run_folder, records):
    folder = run_folder / "ranks/start_0"
    folder.mkdir(parents=True)
    for each in records:
        (folder / f"rank_{each['rank']}.json").write_text(json.dumps(each))
    return folder


def stuck_reader():
    return [record(rank, at("data") if rank == 2 else waiting_in("the batch", HOST, [2], "data")) for rank in RING]


@pytest.mark.parametrize("cut_rank", [0, 2])
def test_diagnose_names_the_culprit_wherever_a_file_is_cut(cut_rank, tmp_path):
    path = save(tmp_path, stuck_reader()) / f"rank_{cut_rank}.json"
    (tmp_path / "hang_report.json").write_text('{"kind": "da')
    whole = path.read_text()
    for length in range(0, len(whole), 3):
        path.write_text(whole[:length])
        assert diagnosis(tmp_path).startswith(("VERDICT: rank 2 on b is stuck", "VERDICT: the others wait for rank 2"))


def test_diagnose_finds_the_silent_rank_of_a_job_that_was_cancelled_before_any_alarm(tmp_path):
    save(tmp_path, [record(rank, in_ring(rank, 1), False, idle_s=2 if rank == 1 else 300) for rank in RING])
    assert "VERDICT: rank 1 on a fell silent" in diagnosis(tmp_path)


def test_diagnose_blames_nobody_in_a_job_that_makes_progress(tmp_path):
    save(tmp_path, [record(rank, at("data"), False, idle_s=rank) for rank in RING])
    assert "no stall" in diagnosis(tmp_path) and "VERDICT" not in diagnosis(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_diagnose_reads_a_report_that_an_editor_saved_and_prints_no_control_codes(encoding, tmp_path, capsys):
    ranks = {each["rank"]: each | {"host": "\x1b[2J"} for each in stuck_reader()}
    (tmp_path / "mailed.json").write_text(json.dumps({"ranks": ranks}, indent=1), encoding, newline="\r\n")
    run([str(tmp_path / "mailed.json")])
    assert capsys.readouterr().out.startswith(r"VERDICT: rank 2 on \x1b[2J is stuck in its data loader at step 7")


@pytest.mark.parametrize(
    "report", [None, {"ranks": [1]}, {"ranks": {"0": 5}}, {"ranks": {"0": {"world": 10**12}}}, {"ranks": {"0": {}}}]
)
def test_diagnose_refuses_what_is_no_record(report, tmp_path):
    if report:
        (tmp_path / "hang_report.json").write_text(json.dumps(report))
    with pytest.raises(InputError, match="give the"):
        run([str(tmp_path)])


def test_a_step_that_takes_many_times_as_long_as_the_last_has_stalled():
    def after_a_step_of(seconds):
        return judge(record(rank, waiting_in("the step's program", "device"), took_before_s=seconds) for rank in RING)

    assert [after_a_step_of(seconds) for seconds in (10, 590)] == [("transfer", []), ("undecided", [])]


@pytest.mark.parametrize(
    ("stuck", "down", "suspects"),
    [({0: ["2"], 3: ["2"]}, None, [2]), ({1: ["2", "other"]}, None, [1, 2]), ({}, 3, [3])],
)
def test_the_hosts_kernels_say_where_a_step_has_stalled(stuck, down, suspects):
    def wires(rank):
        return {"own": [str(rank)], "stuck": stuck.get(rank, []), "ports_down": ["mlx5_0:1"] * (rank == down)}

    records = [record(rank, waiting_in("the step's program", "device"), wires=wires(rank)) for rank in RING]
    assert judge(records) == ("transfer", suspects)


def test_a_stage_whose_host_has_posted_a_send_is_named_and_not_the_one_that_waits_for_it():
    def of_rank(rank):
        progress, pair = at(), [rank % 2, rank % 2 + 2]
        if rank < 2:
            progress.wait_for(progress.post("all-gather of tp's tokens", [0, 1], "tp"))
            progress.post("the stages' activations", pair, "link 0", [rank + 2])
        else:
            progress.wait_for(progress.post("the stages' activations", pair, "link 0", [rank - 2]))
        return record(rank, progress)

    assert judge(map(of_rank, RING)) == ("transfer", [0, 1])
