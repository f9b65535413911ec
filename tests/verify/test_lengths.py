import pytest

from sketchtune import Target, te
from sketchtune.runner.bench import Bench
from tests.verify.test_check import judge


def masked_sum(sees, *names):
    x, r, lengths = te.placeholder((4, 1000), name="X"), te.reduce_axis((0, 1000)), [te.var(n, "int32") for n in names]
    return te.create_prim_func([x, *lengths, te.compute((4,), lambda i: te.sum(x[i, r], r, where=sees(r, *lengths)))])


@pytest.mark.parametrize("inputs", [None, {"n": 301}])
@pytest.mark.parametrize(
    "wrong",
    [
        lambda t, n: t < te.max(n, 1),
        lambda t, n: (t < n) & (n != 1),
        lambda t, n: t < n // 2 * 2 + (n == 1),
        lambda t, n: t < te.min(n, 999),
    ],
    ids=["none", "one", "inside", "all"],
)
def test_a_kernel_that_is_wrong_at_one_length_fails(wrong, inputs):
    error = judge(right := masked_sum(lambda t, n: t < n, "n"), inputs)
    assert error(right) is None
    assert error(masked_sum(wrong, "n")).startswith("mismatch")


def timed_lengths(func):
    bench = Bench(func, Target("cpu"))
    bench.prepare()
    return [int(array) for array in bench.checks[0].arrays[1:-1]]


def test_timing_uses_a_usual_length_whatever_its_spelling():
    assert timed_lengths(masked_sum(lambda t, n: t < n, "n")) == [601]
    assert timed_lengths(masked_sum(lambda t, n: n - t > 0, "n")) == [601]
    start, stop = timed_lengths(masked_sum(lambda t, start, stop: (start <= t) & (t < stop), "start", "stop"))
    assert 0 < start < stop - 250
