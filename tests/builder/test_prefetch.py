import numpy as np
import pytest

import sketchtune
from sketchtune import Target, workloads
from sketchtune.analysis.constants import phases
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.cpu.prefetch import PREFETCH, prefetch
from sketchtune.builder.cpu.weight_streams import LEAD_BYTES
from sketchtune.builder.passes import run_passes
from sketchtune.ir.index import Index
from sketchtune.ir.rewrite import substitute
from sketchtune.ir.stmt import loops_in
from tests.builder.building import fenced

TARGET = Target("cpu", cores=2, l2_bytes=4096)


def asked_for(batch, rows, order):
    """The byte offsets that a batched product prefetches, in turn, of weights that are packed in panels of 4096."""
    func = workloads.einsum("bik,bkj->bij", (batch, rows, 64), (batch, 64, 64)).with_attr("layout_free_buffers", [1])
    sch = sketchtune.Schedule(func)
    b, i, j, k = sch.get_loops(product := sch.get_child_blocks(sch.get_block("root"))[0])
    sch.transform_layout(sch.cache_read(product, 1, "global"), ("write", 0), lambda b, k, j: (b, j // 16, k, j % 16))
    half, panel, lane = sch.split(j, [2, 2, 16])
    named = {"batch": b, "rows": i, "half": half, "panel": panel}
    sch.reorder(*(named[name] for name in order.split()), k, lane)
    sch.vectorize(lane)
    sch.decompose_reduction(product, k)
    x, identity = np.ones((batch, rows, 64), np.float32), np.tile(np.eye(64, dtype=np.float32), (batch, 1, 1))
    assert np.array_equal(sketchtune.build(sch, TARGET)(x, identity), x)
    run = run_passes(phases(sch.func).run, TARGET, PASSES)
    loops = [loop for loop in loops_in(prefetch(run, run.buffers[3:], TARGET).root.body) if loop.kind == "serial"]
    ((_, offset),) = loops[-1].attrs[PREFETCH]
    points = np.ndindex(*(loop.extent for loop in loops))
    return [substitute(offset, {loop.var: Index(at) for loop, at in zip(loops, point)}).const for point in points]


def test_the_next_panel_is_asked_for_evenly_while_the_rows_pass_this_one():
    assert asked_for(1, 8, "batch half panel rows") == list(range(4096, 5 * 4096, 8))


def test_blocks_are_asked_for_in_the_order_of_their_use_though_they_lie_apart():
    blocks = np.reshape(asked_for(3, 8, "half batch rows panel"), (6, -1))
    for asked, start in zip(blocks, 8192 * np.array([2, 4, 1, 3, 5])):
        assert sorted(asked) == list(range(start, start + 8192, 8))


def test_weights_that_are_used_once_are_asked_for_a_fixed_distance_ahead():
    assert asked_for(1, 1, "batch rows half panel") == list(range(LEAD_BYTES, LEAD_BYTES + 4 * 4096, 64))


SPARSE_ROWS = """
def f(PTR: T.Buffer((9,), "int32"), COL: T.Buffer((40,), "int32"), B: T.Buffer((100, 32)), C: T.Buffer((8, 32))):
    for i in range(8):
        for p in range(PTR[i], PTR[i + 1]):
            for j in range(32):
                with T.block("C"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    vp = T.axis.reduce(40, p)
                    {update}
"""


@pytest.mark.parametrize("update", ["C[vi, vj] += B[COL[vp], vj]", "B[COL[vp], vj] += C[vi, vj]"])
def test_rows_of_a_ragged_loop_are_prefetched_without_reading_past_the_indices(update):
    func = sketchtune.parse(SPARSE_ROWS.format(update=update))
    schedules = (sketch.sample(seed) for sketch in sketchtune.design_space(func, TARGET) for seed in range(4))
    kernel = next(each for sch in schedules if "llvm.prefetch" in (each := sketchtune.build(sch, TARGET)).source)
    pointers, columns = np.array([0, 3, 3, 10, 11, 20, 33, 39, 40], "int32"), np.arange(40, dtype="int32") * 7 % 100
    expected = [pointers, columns, np.arange(3200, dtype="float32").reshape(100, 32), np.ones((8, 32), "float32")]
    kernel(*(actual := list(map(fenced, expected))))
    sketchtune.evaluate(func, *expected)
    assert all(map(np.array_equal, actual, expected))
