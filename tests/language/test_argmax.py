import numpy as np
import pytest

from sketchtune import Error, build, evaluate, te
from tests.selections import awkward_rows, by_te


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8", "bool"])
@pytest.mark.parametrize(("reducer", "expected"), [(te.argmax, np.argmax), (te.argmin, np.argmin)])
def test_the_index_is_numpys(reducer, expected, dtype):
    with np.errstate(all="ignore"):
        x = awkward_rows((32, 9)).astype(dtype)
    func = by_te(reducer, x.shape, dtype)
    for result in (evaluate(func, x), build(func)(x)):
        assert result.dtype == "int32" and np.array_equal(result, expected(x, axis=1))


def test_one_axis_gives_its_own_value_and_several_a_flat_position():
    x = te.placeholder((4, 6), name="X")
    i, j, tail = te.reduce_axis((0, 4)), te.reduce_axis((0, 6)), te.reduce_axis((2, 6))
    flat = te.compute((), lambda: te.argmin(x[i, j], [i, j]))
    odd = te.compute((4,), lambda row: te.argmax(x[row, tail], tail, where=tail % 2 == 1))
    picked = te.compute((4,), lambda row: x[row, odd[row]])
    a = np.random.default_rng(0).standard_normal((4, 6), "float32")
    results = build(te.create_prim_func([x, flat, picked]))(a)
    assert results[0] == a.argmin() and np.array_equal(results[1], a[:, 3::2].max(1))


def test_the_sizes_may_be_given_later():
    n = te.var("n")
    x, i, j = te.placeholder((3, n), name="X"), te.reduce_axis((0, 3)), te.reduce_axis((0, n))
    func = te.create_prim_func([x, te.compute((), lambda: te.argmax(x[i, j], [i, j]))]).specialize(n=5)
    assert build(func)(np.eye(3, 5, -2, "float32")) == 10


def test_an_empty_axis_is_an_error():
    with pytest.raises(Error, match="argmax has no terms"):
        by_te(te.argmax, (3, 0))
