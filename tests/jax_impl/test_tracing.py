from jax_impl.tracing import sources_of, until_their_ends


def test_an_operation_that_xla_made_up_belongs_where_its_neighbour_does():
    program = '%exp.1 = f32[2] exp(%x), metadata={op_name="step/attention/exp"}\n%fusion.2 = f32[2] fusion(%exp.1)'
    assert sources_of(program) == {"exp.1": "step/attention/exp", "fusion.2": "step/attention/"}


def test_a_product_that_runs_on_other_threads_is_not_taken_for_idleness():
    timeline = [("dot", 0, 1), ("add", 1, 3), ("end: add", 3.5, 0), ("end: dot", 9, 0), ("dot", 10, 1), ("mul", 12, 1)]
    events = [{"name": name, "ts": start, "dur": length, "tid": 0} for name, start, length in timeline]
    operations = [event for event in events if not event["name"].startswith("end")]
    found = until_their_ends(operations, events)
    assert [event["dur"] for event in found] == [9, 3, 1, 1]
    assert found[0]["tid"] != found[1]["tid"]
