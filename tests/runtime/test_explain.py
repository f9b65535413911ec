import pickle

import numpy as np
import pytest

from sketchtune import Error, Schedule, Target, build, design_space, te, workloads
from sketchtune.analysis.roofline import limit

TWO_CORES = Target("cpu", cores=2)


def two_stages(n=512):
    a = te.placeholder((n, n), name="A")
    k = te.reduce_axis((0, n), "k")
    scaled = te.compute((n, n), lambda i, j: a[i, j] * 2, "scaled")
    return te.create_prim_func([a, te.compute((n,), lambda i: te.max(scaled[i, k], k), "most")])


def lookup():
    table, where = te.placeholder((1 << 16,), name="table"), te.placeholder((8,), "int32", name="where")
    return te.create_prim_func([table, where, te.compute((8,), lambda i: table[where[i] - 1], "found")])


def test_a_kernel_keeps_its_schedule_through_binding_and_pickling():
    sch = design_space(workloads.get("GMM", m=16, n=16, k=16))[0].sample(0)
    kernel = build(sch)
    kernel = pickle.loads(pickle.dumps(kernel.bind(**{kernel.params[1].name: np.ones((1, 16, 16), "float32")})))
    assert kernel.schedule.func == sch.func and str(kernel.schedule.trace) == str(sch.trace)
    assert kernel.schedule is not kernel.schedule and kernel.explain().seconds > 0


def test_each_stage_has_its_own_time_threads_vectors_and_limit():
    sch = Schedule(two_stages())
    sch.parallel(sch.get_loops("scaled")[0])
    explanation = build(sch, TWO_CORES).explain()
    first, second = explanation.stages
    assert (first.blocks, first.threads, first.lanes) == (("scaled",), 2, TWO_CORES.vector_bytes // 4)
    assert (second.blocks, second.threads, second.lanes) == (("most",), 1, 1)
    assert first.share == first.limit.seconds / first.seconds and second.seconds > 0
    assert first.limit.bound == "memory" and first.limit.seconds > second.limit.seconds
    assert "Stage 2: most" in str(explanation) and "sch.parallel(" in str(explanation)


def test_a_program_that_was_built_as_written_says_so_and_why_rules_pass_its_blocks_over():
    explanation = build(two_stages(32)).explain()
    assert not explanation.schedule.trace.instructions and "no schedule" in str(explanation)
    (stage,) = build(workloads.get("GMM", m=16, n=16, k=16)).explain().stages
    reasons = {reason.rule: reason.text for reason in stage.passed_over}
    assert "intrinsic" in reasons["tensorize"] and "register_tiles" not in reasons


def test_packing_constant_weights_is_no_stage():
    sch = Schedule(workloads.get("GMM", m=16, n=16, k=16).with_attr("layout_free_buffers", [1]))
    copy = sch.get(sch.cache_read(sch.get_child_blocks(sch.get_block("root"))[0], 1, "global")).name
    explanation = build(sch).explain()
    assert explanation.prepared == (copy,) and [copy in stage.blocks for stage in explanation.stages] == [False]


def test_arguments_are_used_and_never_written():
    kernel, table, found = build(lookup()), np.ones(1 << 16, "float32"), np.zeros(8, "float32")
    assert kernel.explain(table, np.ones(8, "int32"), found).seconds > 0 and not found.any()
    made_up = kernel.explain()
    assert made_up.seconds is None and "Nothing was timed" in str(made_up) and "pass arguments" in str(made_up)
    with pytest.raises(Error, match="where"):
        kernel.explain(table, np.ones(9, "int32"))


def test_a_cuda_kernel_is_explained_without_a_device():
    sch = Schedule(two_stages())
    for block in ("scaled", "most"):
        outer, inner = sch.split(sch.get_loops(block)[0], [None, 64])
        sch.bind(outer, "blockIdx.x")
        sch.bind(inner, "threadIdx.x")
    stages = build(sch, "cuda:arch=sm_90").explain().stages
    assert [(stage.threads, stage.lanes, stage.limit.bound) for stage in stages] == [(512, 1, "memory")] * 2


def test_the_limit_is_the_peak_for_a_product_and_counts_only_the_loads_of_a_gather():
    target = Target("cpu", arch="x86-64-v3", cores=4, l1_bytes=32768)
    product = limit(workloads.get("GMM", m=512, n=512, k=512), target)
    assert product == (pytest.approx(512**3 / (4 * 2 * 8 * 3e9)), "compute")
    assert limit(lookup(), target) == (pytest.approx(3 * 8 * 4 / (4 * 64 * 3e9)), "memory")
