"""Programs that are written as loops get blocks, threads and vectors, and keep their results."""

from functools import cache, partial
from random import Random

import numpy as np
import pytest

import sketchtune
from sketchtune import Schedule, ScheduleError, design_space, te, workloads
from sketchtune.analysis import stage
from sketchtune.ir.stmt import For, definitions, walk
from sketchtune.space.as_written import serial_nests
from tests.loop_programs import PROGRAMS, inputs_for, program

CPU = "cpu:cores=2"


def results(call, func):
    """Every array after the call, whether it is updated in place or returned."""
    arrays = inputs_for(func)
    returned = call(*arrays)
    return [*arrays, *(() if returned is None else returned if isinstance(returned, tuple) else [returned])]


@cache
def expected(func):
    return results(partial(sketchtune.evaluate, func), func)


def assert_same(call, func):
    for got, wanted in zip(results(call, func), expected(func), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def usual(name):
    return design_space(sketchtune.parse(PROGRAMS[name]), CPU)[0].candidate(Random(0), {})


def kinds(sch):
    return {loop.thread or loop.kind for loop in walk(sch.func.root.body) if isinstance(loop, For) and loop.extent > 1}


@pytest.mark.parametrize("name", PROGRAMS)
def test_candidates_compute_what_the_loops_do(name):
    func = sketchtune.parse(PROGRAMS[name])
    for sketch in design_space(func, CPU):
        for sch in sketch.candidate(Random(0), {}), sketch.sample(1), sketch.sample(2):
            assert_same(sketchtune.build(sch, CPU), func)


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_cuda_they_bind_their_independent_axes(name):
    func = sketchtune.parse(PROGRAMS[name])
    sch = design_space(func, "cuda:arch=sm_80")[0].sample(0)
    assert ("threadIdx.x" in kinds(sch)) == (name != "edit_distance")
    assert_same(sketchtune.build(sch, "cuda:arch=sm_80").emulate, func)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in PROGRAMS
        if name not in ("edit_distance", "softmax", "ragged_scan", "ragged_softmax", "first_match")
    ],
)
def test_independent_axes_get_vectors(name):
    assert "vectorized" in kinds(usual(name))


@pytest.mark.parametrize(
    "name",
    [
        "cumsum",
        "cumsum_with_accumulator",
        "long_cumsum",
        "selective_scan",
        "time_steps",
        "sparse_product",
        "ragged_scan",
    ],
)
def test_independent_axes_get_threads(name):
    assert "parallel" in kinds(usual(name))


@pytest.mark.parametrize(
    ("outer", "row", "element"),
    [
        ("if V[i] > 0:", "i", "p"),
        ("if i % 2 == 0:", "i", "p"),
        ("if i < 30:", "i // 2", "p"),
        ("if i < 30:", "i", "p + 1"),
    ],
)
def test_rows_that_may_overlap_unnoticed_stay_serial(outer, row, element):
    body = f"""
    for i in range(40):
        {outer}
            for p in range(P[{row}], P[{row} + 1]):
                with T.block("Y"):
                    Y[{element}] = V[i]
"""
    sch = Schedule(sketchtune.parse(program("P:41:int32 V:3000 Y:3000", body)))
    with pytest.raises(ScheduleError, match="may meet at an element of Y"):
        sch.parallel(sch.get_loops("Y")[0])


def test_a_product_in_plain_loops_becomes_the_product():
    sch = Schedule(func := sketchtune.parse(PROGRAMS["product"]))
    sch.infer_blocks()
    assert sch.func == workloads.einsum("ik,kj->ij", (33, 45), (45, 37))
    assert sch.original.key == func.key != sch.func.key


def test_a_softmax_that_reuses_its_buffers_becomes_stages_with_one_writer_each():
    sch = Schedule(sketchtune.parse(PROGRAMS["softmax"]))
    sch.infer_blocks()
    blocks = definitions(sch.func.root.body)
    assert [stage.is_reduction(each) for each in blocks] == [True, False, True, False]
    assert all(map(stage.is_complete, blocks)) and len(sch.func.root.allocs) == 3


def test_a_value_that_flows_back_keeps_its_statements_in_one_loop():
    body = """
    s = T.alloc_buffer((), "float32")
    s[()] = 0.0
    for i in range(9):
        Y[i] = s[()]
        for k in range(7):
            s[()] += X[i, k] * Y[i] + 1.0
"""
    sch = Schedule(func := sketchtune.parse(program("X:9x7 Y:9", body)))
    sch.infer_blocks()
    assert len(definitions(sch.func.root.body[-1:])) == 2
    assert_same(sketchtune.build(sch), func)


def test_a_scan_along_memory_moves_whole_vectors():
    source = sketchtune.build(usual("cumsum"), CPU).source
    assert "shufflevector" in source and "fadd <" in source


@pytest.mark.parametrize(("name", "instruction"), [("ragged_softmax", "fadd <"), ("first_match", "fcmp ogt <")])
def test_a_row_that_runs_alone_has_vectors_for_its_sums_and_searches(name, instruction):
    assert instruction in sketchtune.build(usual(name), CPU).source


def test_a_scans_result_is_an_output_of_the_call():
    for name in "cumsum", "long_cumsum", "edit_distance":
        assert sketchtune.parse(PROGRAMS[name]).params[-1].role == "output"
    in_place = program("Y:9", "\n    for j in range(1, 9):\n        Y[j] = Y[j - 1] * 2.0")
    assert sketchtune.parse(in_place).params[0].role == "inplace"


def scan(step, dtype="int32", start="s[()] = 1"):
    body = f"""
    for i in range(3):
        s = T.alloc_buffer((), "{dtype}")
        {start}
        for j in range(23):
            s[()] = {step}
            Y[i, j] = s[()]
        Z[i] = s[()]
"""
    sch = Schedule(sketchtune.parse(program(f"X:3x23:{dtype} Y:3x23:{dtype} Z:3:{dtype}", body)))
    sch.infer_blocks()
    return sch, sch.hoist_independent_loops(sch.get_child_blocks("root")[-1])[0]


@pytest.mark.parametrize("step", ["s[()] + X[i, j]", "T.max(X[i, j] * j, s[()])", "s[()] * (X[i, j] | 1)"])
@pytest.mark.parametrize("chunk", [1, 4, 11])
def test_an_associative_scan_splits_into_chunks(step, chunk):
    sch, row = scan(step)
    chunks = sch.split_scan(row, chunk)[2]
    sch.parallel(sch.fuse(*sch.get_loops(chunks)))
    assert_same(sketchtune.build(sch), sch.original)


@pytest.mark.parametrize(("step", "dtype"), [("s[()] * 2 + X[i, j]", "int32"), ("s[()] * X[i, j]", "float32")])
def test_other_scans_stay_whole(step, dtype):
    sch, row = scan(step, dtype)
    with pytest.raises(ScheduleError, match="is not `s = s op term`"):
        sch.split_scan(row, 4)


def test_the_user_is_told_once_which_nest_stays_as_written_and_why(capsys):
    func = sketchtune.parse(PROGRAMS["edit_distance"])
    kernel = sketchtune.tune(func, trials=2, database=None).kernel
    told = (
        "The nest that writes D stays as written, on one thread: an iteration may depend on an earlier one, in loop i"
    )
    assert capsys.readouterr().err.count(told) == 1
    assert told in str(kernel.explain())
    assert "stays as written" not in str(sketchtune.build(usual("cumsum"), CPU).explain())


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(2):\n  p = 1.0\n  for j in range(9000):\n   p *= X[j]\n  Y[i] = p",
        "for i in range(2):\n  Y[i] = 1.0\n for i, j in T.grid(2, 9000):\n  Y[i] *= X[j]",
        "for i in range(2):\n  Y[i] = 1.0\n for j in range(9000):\n  Y[K[j]] *= X[j]",
    ],
)
def test_a_product_of_floats_in_loops_keeps_its_order(body):
    func = sketchtune.parse(program("K:9000:int32 X:9000 Y:2", f"\n {body}"))
    factors = np.tile(np.float32([1024, 1 / 1024]), 4500)
    for sch in [Schedule(func), *(sketch.sample(seed) for sketch in design_space(func, CPU) for seed in range(3))]:
        assert sketchtune.build(sch, CPU)(np.zeros(9000, "int32"), factors).tolist() == [1, 1]


def test_the_fallback_of_an_argmax_is_not_reported_as_a_serial_nest():
    x, k = te.placeholder((512, 1000)), te.reduce_axis((0, 1000))
    func = te.create_prim_func([x, te.compute((512,), lambda i: te.argmax(x[i, k], k))])
    assert not serial_nests(design_space(func, CPU)[0].candidate(Random(0), {}).func)
