import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sketchtune
from sketchtune import Schedule, ScheduleError, te, workloads
from sketchtune.analysis import stage
from sketchtune.ir.stmt import definitions
from sketchtune.schedule.trace import Trace

RIGHT_FIRST = [[1, 2], [0, 1]]
SHAPES = (5, 7), (7, 67), (67, 3)


def product(a, b, name):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k), name)


def chain(dtype="float32", between=lambda t: t, keep=False):
    a, b, c = (te.placeholder(shape, dtype, name) for shape, name in zip(SHAPES, "ABC"))
    first = product(a, b, "T")
    return te.create_prim_func([a, b, c, *[first] * keep, product(between(first), c, "out")])


def one_nest(dtype="float32"):
    return workloads.einsum("ij,jk,kl->il", *SHAPES, dtype=dtype)


def reordered(func, order=RIGHT_FIRST):
    sch = Schedule(func)
    sch.reassociate("out", order)
    return sch


def reductions(sch):
    found = filter(stage.is_reduction, definitions(sch.func.root.body))
    return [[axis.var.extent for axis in definition.axes] for definition in found]


def operands(dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in SHAPES]


@pytest.mark.parametrize("make", [chain, one_nest])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_nest_and_a_chain_become_the_same_two_products(make, dtype):
    sch = reordered(make(dtype))
    assert reductions(sch) == [[7, 3, 67], [5, 3, 7]]
    a, b, c = operands(dtype)
    assert_allclose(sketchtune.build(sch)(a, b, c), a @ b @ c, atol=300 * np.finfo(dtype).eps)


def test_integers_need_no_guard_and_wrap_to_the_same_bits():
    sch = reordered(chain("int32"))
    assert len(sch.func.root.body) == 2
    arrays = [np.random.default_rng(0).integers(-(2**31), 2**31, shape, "int32") for shape in SHAPES]
    assert_array_equal(sketchtune.build(sch)(*arrays), arrays[0] @ arrays[1] @ arrays[2])


@pytest.fixture(scope="module", params=[chain, one_nest])
def kernels(request):
    return sketchtune.build(Schedule(request.param())), sketchtune.build(reordered(request.param()))


@pytest.mark.parametrize("scales", [(1e-30, 1e25, 1e25), (1e30, 1e-25, 1e-25), (1e10, 1e-21, 1e-21), (0, 1e30, 1e30)])
@pytest.mark.parametrize("whole", [True, False])
def test_data_that_only_the_new_order_would_take_out_of_range_are_summed_as_written(kernels, scales, whole):
    a, b, c = map(np.abs, operands())
    for part, scale in zip((a, b, c) if whole else (a, b, c[:, -1:]), scales):
        part *= np.float32(scale)
    assert_allclose(kernels[1](a, b, c), a.astype(float) @ b @ c, rtol=1e-5)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("position", range(3))
def test_infinities_and_nans_reach_the_same_elements(kernels, position, value):
    arrays = operands()
    arrays[position][-1, -1] = value
    assert_allclose(kernels[1](*arrays), kernels[0](*arrays), atol=1e-4)


def test_ordinary_data_with_zeros_and_nans_take_the_new_order(kernels):
    """B C is exactly 0 here, but with A first the two terms round differently."""
    a, b, c = operands()
    b[:, 2:], c[2:] = 0, 0
    b[:, 0], c[0] = np.round(b[:, 0] * 64), -3
    b[:, 1], c[1] = 3 * b[:, 0], 1
    a[0, 0] = np.nan
    assert kernels[0](a, b, c)[1:].any()
    assert not kernels[1](a, b, c)[1:].any()


def test_the_guard_scans_all_of_an_operand_that_threads_share():
    shapes = (2, 301), (301, 331), (331, 2)
    kernel = sketchtune.build(reordered(workloads.einsum("ij,jk,kl->il", *shapes)))
    a, b, c = (np.full(shape, value, "float32") for shape, value in zip(shapes, (1e-30, 1, 1e10)))
    b[-1, -1] = 1e35
    assert_allclose(kernel(a, b, c), a.astype(float) @ b @ c, rtol=1e-3)


@pytest.mark.parametrize("seed", range(25))
def test_any_order_of_any_einsum_gives_the_same_whole_numbers(seed):
    rng = random.Random(seed)
    extents = {label: rng.randint(1, 4) for label in "abcde"}
    terms = ["".join(rng.choices("abcde", k=rng.randint(0, 3))) for _ in range(rng.randint(2, 4))]
    labels = sorted({*"".join(terms)})
    subscripts = ",".join(terms) + "->" + "".join(rng.sample(labels, rng.randint(0, len(labels))))
    dtype = rng.choice(["float32", "int64"])
    arrays = [np.random.default_rng(seed).integers(-3, 4, [extents[x] for x in term]).astype(dtype) for term in terms]
    order, left = [], len(terms)
    while left > 1:
        order.append(rng.sample(range(left), rng.randint(1, min(left, 3))))
        left -= len(order[-1]) - 1
    sch = reordered(workloads.einsum(subscripts, *arrays), order)
    assert_array_equal(sketchtune.evaluate(sch.func, *arrays), np.einsum(subscripts, *arrays))


def test_a_start_and_a_scaling_stage_are_kept():
    func = sketchtune.parse("""
def main(A: T.Buffer((4, 5)), s: T.Buffer((4,)), x: T.Buffer((5,)), bias: T.Buffer((4,)), y: T.Buffer((4,))):
    scaled = T.alloc_buffer((5, 4))
    for k, i in T.grid(5, 4):
        with T.block("scaled"):
            vk, vi = T.axis.remap("SS", [k, i])
            scaled[vk, vi] = A[vi, vk] * s[vi]
    for k, i in T.grid(5, 4):
        with T.block("out"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                y[vi] = bias[vi]
            y[vi] += scaled[4 - vk, vi] * x[vk]
""")
    a, s, x, bias = (np.arange(np.prod(shape), dtype="float32").reshape(shape) for shape in ((4, 5), 4, 5, 4))
    kernel = sketchtune.build(reordered(func, [[0, 2], [0, 1]]))
    assert_array_equal(kernel(a, s, x, bias), bias + s * (a[:, ::-1] @ x))


@pytest.mark.parametrize(
    ("func", "order", "message"),
    [
        (chain(), [[0, 1]], "has 3 operands; give steps"),
        (chain(), [[0, 0], [0, 1]], "give distinct positions"),
        (chain(), [[1, 2], [1, 2]], "has 2 operands at step 1"),
        (chain(), [1, 2], "list of lists"),
        (chain(keep=True), RIGHT_FIRST, "has 2 operands"),
        (chain(between=lambda t: te.compute(t.shape, lambda i, j: te.max(t[i, j], 0))), RIGHT_FIRST, "has 2 operands"),
        (workloads.einsum("i,i->i", (4,), (4,), dtype="float16"), [[0, 1]], "floats of at least 32 bits"),
    ],
)
def test_a_bad_order_or_a_chain_that_is_not_one_sum_is_refused(func, order, message):
    with pytest.raises(ScheduleError, match=message):
        reordered(func, order)


def test_a_block_that_is_already_tiled_is_refused():
    sch = Schedule(one_nest())
    sch.split(sch.get_loops("out")[0], [None, 2])
    with pytest.raises(ScheduleError, match="before any other primitive"):
        sch.reassociate("out", RIGHT_FIRST)


def test_a_stage_whose_input_is_overwritten_later_is_not_multiplied_out():
    func = sketchtune.parse("""
def main(A: T.Buffer((4,)), B: T.Buffer((4,)), y: T.Buffer((4,))):
    P = T.alloc_buffer((4,))
    for i in range(4):
        with T.block("P"):
            v = T.axis.spatial(4, i)
            P[v] = A[v] * B[v]
    for i in range(4):
        A[i] = 0
    for i in range(4):
        with T.block("out"):
            v = T.axis.spatial(4, i)
            y[v] = P[v] * B[v]
""")
    with pytest.raises(ScheduleError, match="has 2 operands"):
        reordered(func)


def test_the_trace_holds_the_version_and_replays():
    sch = reordered(chain())
    sch.split(sch.get_loops("out_part0")[0], [None, 2])
    assert "order=[[1, 2], [0, 1]], version=1)" in str(sch.trace)
    Trace.from_json(sch.trace.as_json()).apply_to_schedule(again := Schedule(chain()))
    assert again.func == sch.func == sketchtune.parse(sch.func.script())
    with pytest.raises(ScheduleError, match="no version 2 of reassociate"):
        Schedule(chain()).reassociate("out", RIGHT_FIRST, version=2)
