"""The counts of a small program that is written out by hand."""

from jaxprefix.estimating.hlo import Hlo

TEXT = """
%slicing (whole: f32[100,8], row: s32[]) -> f32[1,8] {
  %whole = f32[100,8]{1,0} parameter(0)
  %row = s32[] parameter(1)
  ROOT %part = f32[1,8]{1,0} dynamic-slice(%whole, %row, %row), dynamic_slice_sizes={1,8}
}

%inner (x: bf16[4]) -> bf16[4] {
  ROOT %x = bf16[4]{0} parameter(0)
}

%outer (y: bf16[4]) -> bf16[4] {
  %y = bf16[4]{0} parameter(0)
  %gathered = bf16[16]{0} all-gather(%y), dimensions={0}
  ROOT %unknown = bf16[4]{0} while(%y), condition=%test, body=%inner
}

ENTRY %main (a: f32[100,8], i: s32[], b: bf16[4]) -> bf16[4] {
  %a = f32[100,8]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %b = bf16[4]{0} parameter(2)
  %one = f32[1,8]{1,0} fusion(%a, %i), kind=kLoop, calls=%slicing
  ROOT %known = bf16[4]{0} while(%b), condition=%test, body=%outer, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_only_a_loop_of_unknown_length_waits_for_the_host():
    assert Hlo(TEXT).host_synchronisations() == 3


def test_a_collective_counts_at_every_pass_of_its_loop():
    assert Hlo(TEXT).bytes_exchanged() == 3 * 32


def test_a_slice_is_charged_for_the_part_that_it_takes():
    assert Hlo(TEXT).bytes_moved() == (32 + 4 + 32) + 3 * (8 + 32)
