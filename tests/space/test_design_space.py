from collections import Counter
from random import Random

import numpy as np
import pytest

import sketchtune
from harness.formulas import SMALL, example
from sketchtune import Error, ScheduleError, design_space, parse, te, workloads
from sketchtune.ir.stmt import For, walk
from sketchtune.schedule.sampling import Values
from sketchtune.schedule.trace import Trace
from sketchtune.space.cpu.caches import cache_tiles
from sketchtune.space.cpu.location import place_producer
from sketchtune.space.generate import MAX_SKETCHES
from sketchtune.space.mutate import mutate
from sketchtune.space.sketch import sites_of
from tests.fuzz.differential import check_round_trips
from tests.programs import assert_computes, extents, matmul, two_stages

PARTLY_OPAQUE = """
def f(A: T.Buffer((64, 64)), C: T.Buffer((64, 64))):
    B = T.alloc_buffer((64, 64))
    for i, j in T.grid(64, 64):
        B[i, j] = A[i, j] + T.if_then_else(j > 0, B[i, j - 1], 0)
    for i, j, k in T.grid(64, 64, 64):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 0
            C[vi, vj] += B[vi, vk] * A[vk, vj]
"""


def marked(sch, kind):
    return [loop.extent for loop in walk(sch.func.root.body) if isinstance(loop, For) and loop.kind == kind]


def with_rule(name):
    a = te.placeholder((24,), name="A")
    return te.create_prim_func([a, te.compute((24,), lambda i: a[i] + 1, name="B", attrs={"schedule_rule": name})])


def in_threes(sch, block, target):
    if loops := sch.get_loops(block):
        sch.split(loops[0], [None, 3])
    return [sch]


@pytest.mark.parametrize("name", workloads.names())
def test_a_candidate_of_every_sketch_matches_numpy(name):
    func, (inputs, expected) = workloads.get(name, **SMALL[name][0]), example(name, **SMALL[name][0])
    for seed, sketch in enumerate(design_space(func, "cpu:cores=2")):
        sch = sketch.sample(seed)
        np.testing.assert_allclose(sketchtune.build(sch)(*inputs), expected, rtol=1e-3, atol=1e-3)
        check_round_trips(sch)


def test_a_matrix_times_itself_is_tiled_by_the_default_rules_alone():
    a, k = te.placeholder((37, 37), name="A"), te.reduce_axis((0, 37), name="k")
    func = te.create_prim_func([a, te.compute((37, 37), lambda i, j: te.sum(a[i, k] * a[k, j], axis=k), name="C")])
    assert not any("tiling_structure" in str(sketch) for sketch in design_space(func, rules="classic"))
    sch = design_space(func)[0].candidate(Random(0), {})
    assert marked(sch, "vectorized") and marked(sch, "unroll")
    assert_computes(sch, lambda a: a @ a)


def test_a_stencil_gets_tiles_and_its_producer_a_halo():
    a = te.placeholder((66, 66), name="A")
    rows = te.compute((66, 64), lambda i, j: a[i, j] + a[i, j + 2], name="rows")
    func = te.create_prim_func([a, te.compute((64, 64), lambda i, j: rows[i, j] + rows[i + 2, j], name="B")])
    sch = design_space(func, rules=[cache_tiles, place_producer])[0].apply([[8, 8], [2, 32], 1])
    assert extents(sch, "rows") == [8, 2, 10, 32]
    assert_computes(sch, lambda a: a[:-2, :-2] + a[:-2, 2:] + a[2:, :-2] + a[2:, 2:])


def test_blocks_beside_bare_loops_are_tuned():
    for sketch in design_space(parse(PARTLY_OPAQUE)):
        assert sketch.planners
        assert_computes(sketch.sample(1), lambda a: a.cumsum(1) @ a)


def test_mutation_reaches_every_kind_of_decision():
    sketch, rng = design_space(workloads.get("C1D"), "cpu:cores=2", rules="classic")[0], Random(0)
    sites = sites_of(sketch.sample(0).trace)
    changes = [change for _ in range(300) for change in mutate(sites, rng).items()]
    changed = {name for name, decision in changes if (name, decision) not in [(s.name, s.decision) for s in sites]}
    assert changed == {site.name for site in sites[1:]} and "post#0" in changed  # all but the unit batch loop


def test_apply_is_strict():
    sketch = design_space(matmul(), rules="classic")[0]
    with pytest.raises(ScheduleError, match="one decision for each"):
        sketch.apply([[1, 1, 1, 12]])
    with pytest.raises(ScheduleError, match="does not fit"):
        sketch.apply([[1, 1, 1, 11], [1, 1, 1, 10], [1, 14], 0])


def test_a_block_chooses_a_registered_rule_and_no_other_visits_it():
    sketchtune.register_rule("in_threes", in_threes)
    assert extents(design_space(with_rule("in_threes"), rules=[in_threes])[0].apply([]), "B") == [8, 3]
    assert extents(design_space(with_rule("None"), rules=["in_threes"])[0].apply([]), "B") == [24]


def test_a_list_of_rules_may_name_a_rule_set():
    (sketch,) = design_space(two_stages(), rules=["classic", in_threes])
    assert extents(sketch.apply([]), "C") == [24, 3]


def test_unknown_rules_list_the_known_ones():
    with pytest.raises(Error, match=r'block "B".*winograd_inverse'):
        design_space(with_rule("nonesuch"))
    with pytest.raises(Error, match="classic"):
        design_space(matmul(), rules="clasic")


def test_a_rule_that_forgets_to_return_is_named():
    def forgetful(sch, block, target):
        pass

    with pytest.raises(Error, match="forgetful returned NoneType"):
        design_space(matmul(), rules=[forgetful])


def test_the_number_of_sketches_is_bounded():
    def times_a(left):
        k = te.reduce_axis((0, 4))
        return te.compute((4, 4), lambda i, j: te.sum(left[i, k] * a[k, j], axis=k))

    stage = a = te.placeholder((4, 4), name="A")
    for _ in range(6):
        stage = times_a(stage)
    assert len(design_space(te.create_prim_func([a, stage]), rules="classic")) == MAX_SKETCHES // 6


def test_a_sketch_is_named_by_the_rules_that_shaped_it():
    names = {sketch.name.rpartition("-")[0] for sketch in design_space(workloads.get("GMM"))}
    assert names == {"register_tiles"}


def test_the_log_says_why_a_rule_passed_a_block_over(caplog):
    with caplog.at_level("DEBUG", "sketchtune.space"):
        design_space(workloads.get("GMM"))
    after = caplog.messages[caplog.messages.index('fuse_rows visits block "Z"') + 1]
    assert after == "  passed over: it ends no chain of stages that share their rows and a reduction"


def test_a_size_mutates_mostly_to_its_neighbours():
    rng, sizes = Random(0), Values(tuple(range(1, 30)))
    moves = Counter(abs(sizes.mutate(15, rng) - 15) for _ in range(1000))
    assert not moves[0] and moves[1] > moves[2] > moves[8] > 0


def test_a_named_site_is_stored_with_its_value_and_refuses_bad_options():
    sch = sketchtune.Schedule(matmul())
    sch.split(sch.get_loops("C")[0], [None, sch.sample_choice("rows", [2, 4, 6], decision=6)])
    assert Trace.from_json(sch.trace.as_json()).decisions == [6] and extents(sch, "C")[1] == 6
    for options in ([], [1, "a"], [2, 2], [0.5]):
        with pytest.raises(ScheduleError, match="all whole numbers or all words"):
            sch.sample_choice("rows", options)
