"""Calling a kernel whose sizes have ranges."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from sketchtune import Error, Schedule, te
from sketchtune.target.host import host_archs
from tests.programs import matmul, two_stages
from tests.tensors import Tensor, Unversioned

M, N, K = (te.var(name) for name in "mnk")
PRODUCT = matmul(M, 4, K).specialize(m=range(65), k=range(2, 9, 2))


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.fixture(scope="module", params=["kernel", "evaluate"])
def call(request):
    return (
        sketchtune.build(PRODUCT)
        if request.param == "kernel"
        else lambda *a, **k: sketchtune.evaluate(PRODUCT, *a, **k)
    )


@pytest.mark.parametrize("m", [0, 1, 37, 64])
def test_sizes_are_read_from_the_arrays_however_they_are_passed(call, m):
    a, b, out, expected = ones(m, 6), ones(6, 4), ones(m, 4), np.full((m, 4), 6)
    for _ in range(2):  # The second call finds its shapes known.
        assert_array_equal(call(a, b), expected, strict=False)
        assert_array_equal(call(B=b, A=a), expected)
        assert_array_equal(call(Tensor(a), Unversioned(b)), expected)
        assert_array_equal(call(ones(6, m).T, b), expected)
        assert call(a, b, out) is out and (out == 6).all()


@pytest.mark.parametrize(
    ("args", "error"),
    [
        ((ones(65, 2), ones(2, 4)), r"argument A has shape \(65, 2\).*m in range\(0, 65\)"),
        ((ones(3, 5), ones(5, 4)), r"argument A has shape \(3, 5\).*k in range\(2, 9, 2\)"),
        ((ones(3, 2), ones(4, 4)), r"argument B has shape \(4, 4\).*k is 2 since argument A has shape \(3, 2\)"),
        ((ones(3, 2), ones(2, 4), ones(5, 4)), r"argument C has shape \(5, 4\).*m is 3 since argument A"),
        ((ones(3, 2), ones(2, 5)), r"argument B has shape \(2, 5\), but the program is for \(k, 4\)"),
        ((ones(3), ones(2, 4)), r"argument A has shape \(3,\), but the program is for \(m, k\)"),
        (([[1.0, 1.0]], ones(2, 4)), "argument A must be an array"),
        ((ones(3, 2), np.ones((2, 4))), "argument B has dtype float64"),
    ],
)
def test_a_wrong_argument_is_named_with_the_one_that_it_disagrees_with(call, args, error):
    with pytest.raises(Error, match=error):
        call(*args)


def test_a_size_that_no_input_has_is_passed_as_a_number():
    kernel = sketchtune.build(two_stages(8, N).specialize(n=range(1, 9)))
    assert [param.name for param in kernel.params] == ["A", "C", "n"]
    assert [len(result) for result in (kernel(ones(8), 3), kernel(ones(8), n=np.int64(5)))] == [3, 5]
    assert_array_equal(kernel(ones(8), ones(2), 2), [3, 3])
    for wrong in (0, 9, 2.0, True):
        with pytest.raises(Error, match=r"size n is .*range\(1, 9\)"):
            kernel(ones(8), wrong)
    with pytest.raises(Error, match=r"argument C has shape \(2,\).*n is 3"):
        kernel(ones(8), ones(2), 3)


def test_threads_call_at_different_sizes_at_once(monkeypatch):
    monkeypatch.setattr("sketchtune.runtime.caller.KEPT_CALLERS", 4)
    kernel = sketchtune.build(two_stages(N).specialize(n=range(1, 2000)))
    inputs = [np.full(n, n, "float32") for n in range(1, 2000, 7)]
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(y, x * 2 + 1) for x, y in zip(inputs, pool.map(kernel, inputs)))


def bound_layer(target="cpu"):
    sch = Schedule(matmul(M, 4, 6).with_attr("layout_free_buffers", [1]).specialize(m=range(1, 65)))
    sch.transform_layout("C", ("read", 1), lambda k, j: (j, k))
    return sketchtune.build(sch, target).bind(B=np.arange(24, dtype="float32").reshape(6, 4))


def test_bound_weights_serve_every_size_and_survive_a_pickle():
    """The stored pickle is `bound_layer` for x86-64-v2, and is never written again."""
    kernels = [bound_layer(), pickle.loads(pickle.dumps(bound_layer()))]
    stored = pickle.loads((Path(__file__).parent / "formats" / "ranged-kernel-1.pickle").read_bytes())
    assert stored.func == kernels[0].func
    for kernel in kernels + [stored] * (stored.target.arch in host_archs()):
        for m in (1, 64):
            assert_array_equal(kernel(ones(m, 6)), np.tile([60, 66, 72, 78], (m, 1)))
    assert kernels[0].time(ones(3, 6)) > 0


def test_an_input_whose_shape_has_a_range_cannot_be_bound():
    with pytest.raises(Error, match="B cannot be bound, since its shape has a range"):
        sketchtune.build(PRODUCT).bind(B=ones(2, 4))
