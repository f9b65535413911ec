from random import Random

import pytest

import sketchtune
from sketchtune import Database, Target, workloads
from sketchtune.database import Trial
from sketchtune.space.sketch import site_names
from sketchtune.tuner.adapt import adapt
from sketchtune.tuner.makers import Maker
from tests.programs import matmul

AVX2 = Target("cpu", arch="x86-64-v3", cores=4)


def tiled_by_hand(order, sides):
    """A rule whose one site offers these sides, listed for the axes in this order."""

    def rule(sch, block, target):
        if loops := sch.get_loops(block)[-3:]:
            for axis, side in zip(order, sch.sample_tuple(sides, [1] * len(sides))):
                sch.split(loops[axis], [None, side])
            sch.split(loops[2], sch.sample_perfect_tile(loops[2], 2, 64))
        return [sch]

    return [rule]


def test_decisions_carry_over_by_axis_and_become_the_nearest_that_fit():
    (old,) = sketchtune.design_space(matmul(64, 64, 64), AVX2, tiled_by_hand((0, 1), [[2, 2], [4, 16]]))
    sides = [[4, 16], [2, 2], [16, 5], [64, 4]]
    sketches = sketchtune.design_space(workloads.get("GMM", k=90), AVX2, tiled_by_hand((1, 0), sides))
    with Database(None) as db:
        (record,) = db.add(old.func, AVX2, [Trial(old.apply([1, [4, 16]]).trace, 1.0)])
    assert [list(seed.decisions.values()) for seed in adapt(record, sketches, Random(0))] == [
        [2, [6, 15]],
        [2, [5, 18]],
    ]


@pytest.mark.parametrize(
    ("name", "target"), [("GMM", AVX2), ("DEP", AVX2), ("SFM", AVX2), ("GMM", Target("cuda", arch="sm_80"))]
)
def test_a_record_adapted_to_its_own_program_keeps_its_sketch_and_its_tiles(name, target):
    sketches = sketchtune.design_space(func := workloads.get(name), target)
    with Database(None) as db:
        for sketch in sketches[:2]:
            (record,) = db.add(func, target, [Trial(sketch.sample(1).trace, 1.0)])
            seed = adapt(record, sketches, Random(0))[0]
            assert seed.sketch is sketch
            for site, name in zip(record.trace.sites, site_names(record.trace), strict=True):
                assert seed.decisions[name] == site.decision or "candidates" in site.args  # there weights count too


def test_named_decisions_are_looked_up_and_a_loose_copy_leaves_out_what_was_only_as_large_as_the_program():
    (old,), (new,) = (sketchtune.design_space(matmul(n, n, n), AVX2) for n in (96, 600))
    wanted = {"sum0/width": 24, "sum0/height.s1": 3, "sum0/order": "columns", "sum0/terms": 96}
    with Database(None) as db:
        (record,) = db.add(old.func, AVX2, [Trial(old.apply(wanted).trace, 1.0)])
    faithful, loose = (candidate.decisions for candidate in Maker().make(adapt(record, [new], Random(0)), Random(0)))
    assert faithful.items() >= (wanted | {"sum0/terms": 100}).items()
    assert loose.items() >= (wanted | {"sum0/terms": 600}).items()
