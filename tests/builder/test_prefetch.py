import numpy as np
import pytest

import sketchtune
from sketchtune import Target, workloads
from sketchtune.analysis.constants import phases
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.cpu.prefetch import PREFETCH, prefetch
from sketchtune.builder.passes import run_passes
from sketchtune.builder.tree import loops_in
from sketchtune.ir.index import Index
from sketchtune.ir.rewrite import substitute
from tests.builder.building import fenced

TARGET = Target("cpu", cores=2, l2_bytes=4096)


def test_the_next_panel_is_asked_for_evenly_while_the_rows_pass_this_one():
    sch = sketchtune.Schedule(workloads.einsum("ik,kj->ij", (8, 64), (64, 64)).with_attr("layout_free_buffers", [1]))
    i, j, k = sch.get_loops(product := sch.get_child_blocks(sch.get_block("root"))[0])
    sch.transform_layout(sch.cache_read(product, 1, "global"), ("write", 0), lambda k, j: (j // 16, k, j % 16))
    panel, lane = sch.split(j, [None, 16])
    sch.reorder(panel, i, k, lane)
    sch.vectorize(lane)
    sch.decompose_reduction(product, k)
    run = run_passes(phases(sch.func).run, TARGET, PASSES)
    loops = [loop for loop in loops_in(prefetch(run, run.buffers[3:], TARGET).root.body) if loop.kind == "serial"]
    ((_, offset),) = loops[-1].attrs[PREFETCH]
    points = np.ndindex(*(loop.extent for loop in loops))
    asked = [substitute(offset, {loop.var: Index(at) for loop, at in zip(loops, point)}).const for point in points]
    assert asked == list(range(4096, 5 * 4096, 8))
    a, b = np.ones((8, 64), np.float32), np.eye(64, dtype=np.float32)
    assert np.array_equal(sketchtune.build(sch, TARGET)(a, b), a)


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
