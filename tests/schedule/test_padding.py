"""What a program with ranges computes in its padding never shows: not in a result, an error, or another's memory."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sketchtune
from sketchtune import Error, Schedule, parse, te
from tests.builder.building import fenced
from tests.programs import inputs_of, matmul, row_sums

M, N, K = (te.var(name) for name in "mnk")


def program(shapes, body, **ranges):
    """A script whose parameters are given as `{"X": "(n,)"}`. Those that start with I are int32."""
    head = [f"{name} = T.int32({values})" for name, values in ranges.items()]
    dtypes = {name: "int32" if name.startswith("I") else "float32" for name in shapes}
    head += [f'{name} = T.match_buffer({name}_, {shape}, "{dtypes[name]}")' for name, shape in shapes.items()]
    params = ", ".join(f"{name}_: T.handle" for name in shapes)
    return parse("\n    ".join([f"@T.prim_func\ndef main({params}):", *head, *body.strip().splitlines()]))


def floats(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


def test_run_time_strides_and_tails_stay_between_guard_pages():
    sch = Schedule(matmul(M, N, K).specialize(m=range(9), n=range(40), k=range(7)))
    i, j, k = sch.get_loops("C")
    outer, lanes = sch.split(j, [None, 16])
    sch.reorder(i, outer, k, lanes)
    sch.vectorize(lanes)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), outer)
    kernel = sketchtune.build(sch)
    for m, n, k in [(8, 39, 6), (3, 17, 5), (1, 1, 1), (2, 16, 0), (0, 5, 2), (2, 0, 2)]:
        for side in ("start", "end"):
            a, b, c = (fenced(floats(*shape), side) for shape in ((m, k), (k, n), (m, n)))
            assert_array_equal(kernel(a, b, c), a @ b)


def test_what_a_larger_call_left_in_the_workspace_does_not_reach_a_smaller_one():
    a, k = te.placeholder((N,), name="A"), te.reduce_axis((0, N), name="k")
    logs = te.compute((N,), lambda i: te.log(a[i]), name="L")  # -inf in the padding
    func = te.create_prim_func([a, te.compute((1,), lambda _: te.sum(logs[k], axis=k), name="S")])
    kernel = sketchtune.build(func.specialize(n=range(1, 65)))
    assert np.isnan(kernel(np.full(64, np.nan, "float32")))
    assert_allclose(kernel(floats(5)), np.log(120), rtol=1e-6)


def test_a_schedule_may_rely_on_the_padding_and_is_not_padded_again():
    sch = Schedule(row_sums(M, N).specialize(m=range(1, 5), n=range(1, 25)))
    sch.rfactor(sch.get_loops("S")[1], -1)
    for func in (sch.func, parse(sch.func.script()), pickle.loads(pickle.dumps(sch.func))):
        kernel = sketchtune.build(func)
        for shape in ((4, 24), (3, 5)):
            assert_array_equal(kernel(floats(*shape)), floats(*shape).sum(1))
    for func in (sch.func, sch.func.specialize(m=3, n=5)):
        assert_array_equal(sketchtune.evaluate(func, floats(3, 5)), floats(3, 5).sum(1))


def test_a_size_that_no_array_has_still_ends_its_loop():
    func = program({"Y": "(1,)"}, "Y[0] = 0\nfor i in range(n):\n    Y[0] += i", n=range(20))
    assert [sketchtune.build(func)(n)[0] for n in (0, 4, 19)] == [0, 6, 171]


def test_the_init_runs_if_several_reductions_are_empty():
    a, j, k = te.placeholder((M, N), name="A"), te.reduce_axis((0, M), name="j"), te.reduce_axis((0, N), name="k")
    func = te.create_prim_func([a, te.compute((1,), lambda _: te.min(a[j, k], axis=[j, k]), name="S")])
    for sizes in ({"m": 0, "n": 0}, {"m": range(3), "n": range(3)}):
        assert sketchtune.build(func.specialize(sizes))(floats(0, 0))[0] > 1e38


def test_a_gather_is_checked_against_the_table_of_the_call():
    body = "for i in range(m):\n    Y[i] = X[I[i] - 1]"  # The padding of I would give -1.
    kernel = sketchtune.build(program({"X": "(n,)", "I": "(m,)", "Y": "(m,)"}, body, n=range(50), m=range(9)))
    assert_array_equal(kernel(fenced(floats(4)), np.int32([4, 1])), [4, 1])
    for table, index in ((floats(4), 5), (floats(0), 1)):
        with pytest.raises(Error, match=r"out of bounds.*data in I"):
            kernel(fenced(table), np.int32([index]))


def test_a_scatter_writes_only_the_bins_of_the_call():
    body = "for i in range(m):\n    Y[I[i]] += X[i]"
    kernel = sketchtune.build(program({"X": "(m,)", "I": "(m,)", "Y": "(n,)"}, body, n=range(1, 9), m=range(9999)))
    labels, bins = np.arange(5000, dtype="int32") % 3, fenced(np.zeros(3, "float32"))
    kernel(np.ones(5000, "float32"), labels, bins)  # so many that they are summed in bins of their own
    assert_array_equal(bins, np.bincount(labels))


def test_the_padding_of_a_scatter_fails_no_check():
    body = 'for i in range(m):\n    with T.block("Y"):\n        k = T.axis.reduce(m, i)\n        Y[I[k] - 1] += 1'
    kernel, bins = sketchtune.build(program({"I": "(m,)", "Y": "(n,)"}, body, n=range(9), m=range(9))), floats(2)
    kernel(np.int32([2, 2, 1]), bins)
    assert_array_equal(bins, [2, 4])
    with pytest.raises(Error, match="out of bounds"):
        kernel(np.int32([1]), floats(0))


def test_a_loop_that_would_not_end_on_the_padding_does_not_run_there():
    body = "for i in range(n):\n    x = X[i]\n    while x < 100:\n        x = x * 2\n    Y[i] = x"
    assert_array_equal(
        sketchtune.build(program({"X": "(n,)", "Y": "(n,)"}, body, n=range(9)))(floats(3)), [128, 128, 192]
    )


def test_a_buffer_that_is_written_in_part_at_some_sizes_starts_as_zeros():
    body = "B = T.alloc_buffer((m,))\nfor i in range(n):\n    B[i] = X[i]\nfor i in range(m):\n    Y[i] = B[I[i]]"
    kernel = sketchtune.build(program({"X": "(n,)", "I": "(m,)", "Y": "(m,)"}, body, n=range(1, 5), m=range(1, 5)))
    assert_array_equal(kernel(floats(4), np.int32([3, 2, 1, 0])), [4, 3, 2, 1])
    assert_array_equal(kernel(floats(2), np.int32([3, 2, 1, 0])), [0, 0, 2, 1])


def test_a_program_that_is_out_of_bounds_at_an_end_of_its_range_is_not_built():
    func = program({"X": "(n,)", "Y": "(1,)"}, "Y[0] = X[3]", n=range(1, 9))
    with pytest.raises(Error, match=r"at n=1: .*reads X out of bounds"):
        sketchtune.build(func)
    assert sketchtune.build(func.specialize(n=range(4, 9)))(floats(4)) == 4


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("for i in range(m):\n    Y[i] = X[i]", "reads X out of bounds"),
        (
            "B = T.alloc_buffer((8,))\nfor i in range(n):\n    B[i] = X[i]\nfor i in range(m):\n    Y[i] = B[i] + 0",
            "nothing has written",
        ),
    ],
)
def test_sizes_at_which_the_fixed_program_is_refused_are_refused_at_the_call(body, error):
    kernel = sketchtune.build(program({"X": "(n,)", "Y": "(m,)"}, body, n=range(1, 9), m=range(1, 9)))
    assert_array_equal(kernel(floats(5), 3), floats(3))
    with pytest.raises(Error, match=f"at n=3, m=5: .*{error}"):
        kernel(floats(3), 5)


def test_a_shape_that_would_be_negative_is_refused():
    func = program({"X": "(n,)", "Y": "(n - 2,)"}, "for i in range(n - 2):\n    Y[i] = X[i + 2]", n=range(9))
    with pytest.raises(Error, match=r"at n=0: .*negative"):
        sketchtune.build(func)


def test_a_scan_stops_at_the_size():
    body = (
        "for i in range(m):\n    s = 0.0\n    for j in range(n - 1, -1, -1):\n        s += X[i, j]\n        Y[i, j] = s"
    )
    func = program({"X": "(m, n)", "Y": "(m, n)"}, body, m=range(1, 20), n=range(1, 70))
    for sketch in sketchtune.design_space(func):
        kernel = sketchtune.build(sketch.sample(0))
        for sizes in ({"m": 19, "n": 69}, {"m": 3, "n": 17}):
            (x,) = inputs_of(func.specialize(sizes))
            assert_array_equal(kernel(fenced(x)), x[:, ::-1].cumsum(1)[:, ::-1])
