from random import Random

import numpy as np
import pytest

from sketchtune import Target, build, design_space, te, workloads
from sketchtune.analysis.sliding import rolled
from sketchtune.ir.stmt import definitions
from sketchtune.space.cpu.pipelines import fuse_pipeline
from sketchtune.space.reasons import reasons_for

TARGET = Target("cpu", cores=2)
SEEDS = 24


def pipeline_of(func):
    (sketch,) = [sketch for sketch in design_space(func, TARGET) if "fuse_pipeline" in sketch.rules]
    return sketch


def time_steps(count, shape=(64, 24, 16)):
    def step(u):
        def point(i, j, k):
            inside = te.all(i > 0, i < shape[0] - 1, j > 0, j < shape[1] - 1)
            return te.if_then_else(
                inside, u[i - 1, j, k] + u[i + 1, j, k] - u[i, j - 1, k] - u[i, j + 1, k], u[i, j, k]
            )

        return point

    first = last = te.placeholder(shape, name="A")
    for number in range(count):
        last = te.compute(shape, step(last), f"U{number}")
    return te.create_prim_func([first, last])


def random_chain(rng):
    """Stages that read one or two earlier ones, at shifted, strided or halved indices."""
    shape = [rng.choice([1, 3, 21, 40]) for _ in range(rng.randint(0, 2))] + [rng.choice([19, 70])]
    stages = [te.placeholder(shape, name="A")]
    for number in range(rng.randint(2, 4)):
        sources = {stages[-1].name: stages[-1], (other := rng.choice(stages)).name: other}.values()
        room = [min(sides) for sides in zip(*(source.shape for source in sources))]
        halo = [min(rng.randint(0, 2), side - 1) for side in room]
        times, over = zip(*(rng.choice([(1, 1)] * 6 + [(2, 1), (1, 2)]) for _ in room))
        shape = [((side - beyond - 1) // a + 1) * b for side, beyond, a, b in zip(room, halo, times, over)]
        taps = [(s, [rng.randint(0, beyond) for beyond in halo], rng.randint(1, 3)) for s in sources for _ in range(3)]

        def point(*axes, taps=taps, times=times, over=over):
            at = [axis * a // b for axis, a, b in zip(axes, times, over)]
            return sum(source[tuple(x + d for x, d in zip(at, shift))] * weight for source, shift, weight in taps)

        stages.append(te.compute(shape, point, f"S{number}"))
    return te.create_prim_func([stages[0], stages[-1]])


def check(sch):
    x = np.random.default_rng(0).integers(-3, 4, sch.func.params[0].shape).astype("float32")
    np.testing.assert_array_equal(build(sch, TARGET)(x), build(sch.original)(x))


def test_by_default_every_time_step_slides_within_a_parallel_strip():
    sketch = pipeline_of(time_steps(3))
    sch = sketch.candidate(Random(0), {})
    (nest,) = sch.func.root.body
    assert (nest.kind, nest.extent) == ("parallel", 2)
    assert [window.rows.extent for window in rolled(sch.func.root).values()] == [5, 3]
    check(sch)


def test_a_step_prefetches_the_next_rows_of_arrays_that_the_cache_cannot_hold():
    sketch = pipeline_of(time_steps(3, (64, 24, 128)))
    sch = sketch.candidate(Random(0), {})
    small, large = (build(sch, Target("cpu", cores=2, l2_bytes=size)) for size in (1 << 16, 1 << 20))
    assert "llvm.prefetch" in small.source and "llvm.prefetch" not in large.source
    x = np.random.default_rng(0).random((64, 24, 128), "float32")
    np.testing.assert_array_equal(small(x), large(x))


def test_no_rule_is_said_to_pass_over_a_stage_once_a_pipeline_has_taken_it():
    sketch = pipeline_of(workloads.get("STENCIL", h=37, w=50))
    rules = {reason.rule for reason in reasons_for(sketch.sample(0), TARGET)}
    assert "register_tiles" in rules and not {"fuse_pipeline", "cache_tiles"} & rules


def test_a_long_chain_is_cut_into_pipelines():
    sketch = design_space(time_steps(9), TARGET, rules=[fuse_pipeline])[0]
    sch = sketch.candidate(Random(0), {})
    assert [len(definitions((nest,))) for nest in sch.func.root.body] == [2, 7] and len(rolled(sch.func.root)) == 7


@pytest.mark.parametrize(
    ("placement", "nests", "blocks", "rings"),
    [("inline", 1, 1, 0), ("slide", 1, 2, 1), ("tile", 1, 2, 0), ("stored", 2, 2, 0)],
)
def test_a_stage_is_inlined_slides_has_a_halo_or_is_stored(placement, nests, blocks, rings):
    sketch = pipeline_of(workloads.get("STENCIL", h=37, w=50))
    root = (sch := sketch.candidate(Random(0), {"pipeline.place.1": placement})).func.root
    assert (len(root.body), len(definitions(root.body)), len(rolled(root))) == (nests, blocks, rings)
    check(sch)


def test_a_chain_that_reads_an_intermediate_transposed_is_left_to_other_rules():
    a = te.placeholder((32, 32), name="A")
    b = te.compute((32, 32), lambda i, j: te.exp(a[i, j]), "B")
    func = te.create_prim_func([a, te.compute((32, 32), lambda i, j: b[i, j] + b[j, i], "C")])
    assert not any("fuse_pipeline" in sketch.rules for sketch in design_space(func, TARGET))


def test_random_chains_are_right_under_any_decisions():
    rings = 0
    for seed in range(SEEDS):
        for sketch in design_space(random_chain(Random(seed)), TARGET, rules=[fuse_pipeline])[:1]:
            check(sch := sketch.sample(seed))
            rings += len(rolled(sch.func.root))
    assert rings >= 5
