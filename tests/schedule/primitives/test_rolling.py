from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError, Target, build, te
from sketchtune.analysis.flops import flops
from sketchtune.analysis.sliding import rolled, steady_state
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.passes import run_passes
from sketchtune.builder.tree import allocated_in, with_body
from tests.fuzz.schedules import schedule_at_random

SEEDS = 25
X = np.random.default_rng(0).integers(-9, 9, (26, 8)).astype("float32")


def chain(read, rows=24, reduces=False):
    a, k = te.placeholder(X.shape, name="A"), te.reduce_axis((0, 2), "k")
    b = te.compute(X.shape, lambda i, j: te.sum(a[i, k] * a[i, j], k) if reduces else a[i, j] * 2, "B")
    return te.create_prim_func([a, te.compute((rows, 8), lambda i, j: read(b, i, j), "C")])


def blur(b, i, j):
    return b[i, j] + 3 * b[i + 1, j] - b[i + 2, j]


def in_strips(func, steps=5, rows=1):
    sch = Schedule(func)
    strip, step, _ = sch.split(sch.get_loops("C")[0], [None, steps, rows])
    sch.compute_at("B", step)
    return sch, strip, step


def same_result(sch):
    np.testing.assert_array_equal(build(sch)(X), build(sch.original)(X))


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize(("steps", "rows"), [(24, 1), (5, 1), (3, 3)])
def test_a_ring_holds_one_window_and_each_strip_fills_its_own(steps, rows, reduces):
    sch, strip, _ = in_strips(chain(blur, reduces=reduces), steps, rows)
    sch.rolling_buffer("B", 0)
    sch.parallel(strip)
    if reduces:
        sch.decompose_reduction("B", sch.get_loops("B")[-1])
    lowered = run_passes(sch.func, Target("cpu"), PASSES)
    assert (8 * (rows + 2),) in [buffer.shape for buffer in allocated_in(lowered.root.body)]
    assert f"% {rows + 2}" in replace(lowered, attrs={}).script()
    same_result(sch)


def test_only_the_new_rows_are_computed_and_priced():
    sch, *_ = in_strips(func := chain(blur), steps=24)
    sch.rolling_buffer("B", 0)
    assert flops(sch.func) - flops(with_body(func, steady_state(sch.func.root).body)) == 24 * 2 * 8
    lowered = replace(run_passes(sch.func, Target("cpu"), PASSES), attrs={})
    assert "if ax0 >= T.min(i_1, 1) * 2:" in lowered.script()


def test_a_strided_consumer_takes_longer_steps():
    sch, *_ = in_strips(chain(lambda b, i, j: blur(b, 2 * i, j), rows=12))
    sch.rolling_buffer("B", 0)
    assert [(window.step, window.overlap) for window in rolled(sch.func.root).values()] == [(2, 1)]
    same_result(sch)


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda b, i, j: blur(b, 23 - i, j), "do not advance"),
        (lambda b, i, j: blur(b, i // 2, j), "do not advance"),
        (lambda b, i, j: b[0, j] + b[1, j], "do not advance"),
        (lambda b, i, j: b[i, j] + b[i, 7 - j], "do not overlap"),
    ],
)
def test_a_region_that_does_not_slide_forwards_is_refused(read, reason):
    sch, *_ = in_strips(chain(read))
    with pytest.raises(ScheduleError, match=reason):
        sch.rolling_buffer("B", 0)


def test_a_parallel_loop_and_a_stage_at_the_root_are_refused():
    sch, _, step = in_strips(chain(blur))
    sch.parallel(step)
    with pytest.raises(ScheduleError, match="run at once"):
        sch.rolling_buffer("B", 0)
    with pytest.raises(ScheduleError, match="compute_at it first"):
        Schedule(chain(blur)).rolling_buffer("B", 0)


def test_a_loop_that_becomes_parallel_later_computes_its_halo_again():
    sch, _, step = in_strips(chain(blur))
    sch.rolling_buffer("B", 0)
    sch.parallel(step)
    assert not rolled(sch.func.root)
    same_result(sch)


def test_no_later_primitive_makes_a_rolled_stage_wrong():
    kept = 0
    for seed in range(SEEDS):
        rng = Random(seed)
        sch, *_ = in_strips(chain(blur, reduces=seed % 2), rng.randint(2, 9), rng.randint(1, 3))
        sch.rolling_buffer("B", 0)
        schedule_at_random(sch, rng, rng.randint(1, 6), Counter())
        kept += bool(rolled(sch.func.root))
        same_result(sch)
    assert 0 < kept < SEEDS


def test_a_stage_under_a_loop_over_columns_slides_along_the_rows_further_out():
    sch = Schedule(chain(blur))
    rows, columns = sch.get_loops("C")
    sch.compute_at("B", tile := sch.split(columns, [None, 3])[0])
    sch.rolling_buffer("B", 0)
    assert [window.loop for window in rolled(sch.func.root).values()] == [sch.get(rows).var]
    same_result(sch)
    sch.parallel(tile)
    assert not rolled(sch.func.root)
    same_result(sch)
