import pytest

from common.errors import InputError
from experiments.counting.__main__ import main
from experiments.counting.hlo import Program

# A loop of three turns. Its first transfer runs beside a matmul, and its second beside a fusion only.
TEXT = """HloModule step, is_scheduled=true

%put (stack: f32[3,10], row: bf16[4,10], at: s32[]) -> f32[3,10] {
  %stack = f32[3,10]{1,0} parameter(0)
  %rows = bf16[4,10]{1,0} parameter(1)
  %at = s32[] parameter(2)
  %row = bf16[1,10]{1,0} slice(%rows), slice={[0:1], [0:10]}
  %wide = f32[1,10]{1,0} convert(%row)
  ROOT %updated = f32[3,10]{1,0} dynamic-update-slice(%stack, %wide, %at, %at)
}

%turn (state: (s32[], f32[3,10], bf16[4,10])) -> (s32[], f32[3,10], bf16[4,10]) {
  %state = (s32[], f32[3,10]{1,0}, bf16[4,10]{1,0}) parameter(0)
  %first = (bf16[4,10]{1,0}, bf16[4,10]{1,0}) collective-permute-start(%state), backend_config={"is_sync":false}
  %product = (f8e4m3fn[4,4]{1,0}, s8[99]{0}) custom-call(%state), custom_call_target="__cublas$lt$matmul$f8"
  %arrived = bf16[4,10]{1,0} collective-permute-done(%first)
  %second = (bf16[4,10]{1,0}, bf16[4,10]{1,0}) collective-permute-start(%arrived)
  %fusion = f32[3,10]{1,0} fusion(%state, %arrived, %state), kind=kLoop, calls=%put
  %again = bf16[4,10]{1,0} collective-permute-done(%second)
  ROOT %next = (s32[], f32[3,10]{1,0}, bf16[4,10]{1,0}) tuple(%state, %fusion, %again)
}

ENTRY %main (x: f32[5]) -> f32[10] {
  %x = f32[5]{0} parameter(0)
  %gather = (f32[5]{0}, f32[10]{0}) all-gather-start(%x), backend_config={"is_sync":true}
  %loop = (s32[], f32[3,10]{1,0}) while(%x), condition=%test, body=%turn, backend_config={"known_trip_count":{"n":"3"}}
  %whole = f32[10]{0} all-gather-done(%gather)
  ROOT %copy = f32[10]{0} copy(%whole)
}
"""


def test_a_schedule_counts_exposed_transfers_kernels_and_traffic():
    found = Program(TEXT).schedule()
    assert found.sent == {"collective-permute": 3 * 2 * 80, "all-gather": 40}
    assert found.exposed == {"collective-permute": 3 * 80, "all-gather": 40}
    assert found.kernels == {"cublas$lt$matmul$f8": 3}
    assert found.moved == 3 * (20 + 4 + 40) + 2 * 40  # a row and an index read, a wider row written; and the copy


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([], "give --backend"),
        (["--backend=torch", "--hlo=step.hlo"], "use --backend jax"),
        (["--target=h100", "--all_ranks"], "use --backend torch"),
        (["--backend=jax", "--hlo=step.hlo"], "add --target h100"),
        (["--target=h100", "--hlo=no/such/folder/step.hlo"], "a folder that exists"),
    ],
)
def test_the_command_refuses_before_it_compiles(monkeypatch, arguments, remedy):
    monkeypatch.setattr("sys.argv", ["counting", "--config=demo", *arguments])
    with pytest.raises(InputError, match=remedy):
        main()
