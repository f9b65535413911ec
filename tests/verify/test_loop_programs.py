"""Programs whose trip counts are loaded get inputs like real ones, and a loop that never ends is reported."""

import numpy as np
import pytest

from sketchtune import Error, Target, parse, tune
from sketchtune.analysis.flops import flops
from sketchtune.builder import compile_func
from sketchtune.runner.quick import QuickCheck
from sketchtune.verify.inputs import Uses

CPU = Target("cpu")

SPMV = """
def f(P: T.Buffer(101, "{dtype}"), J: T.Buffer(9000, "int32"), V: T.Buffer(9000), X: T.Buffer(70), Y: T.Buffer(100)):
    for i in range(100):
        Y[i] = 0.0
        for p in range(P[i], P[i + 1]):
            with T.block("Y"):
                vi, vp = T.axis.spatial(100, i), T.axis.reduce(9000, p)
                Y[vi] += V[vp] * X[J[vp]]
"""


def rows(body):
    return parse(
        f"def f(n: T.int32, X: T.Buffer(50), Y: T.Buffer(50)):\n for i in range(50):\n  y = X[i]\n  {body}\n  Y[i] = y"
    )


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_row_pointers_share_out_all_entries(dtype):
    func = parse(SPMV.format(dtype=dtype))
    lengths = np.diff(pointers := Uses(func).whole(func.buffers[0]))
    assert (pointers[0], pointers[-1]) == (0, 9000) and 0 <= lengths.min() < 90 < lengths.max() < 900
    assert QuickCheck(func, CPU).mistake(compile_func(func)) is None


def test_operations_are_counted_by_the_trips_and_not_by_the_bound():
    assert flops(parse(SPMV.format(dtype="int32"))) == 2 * 9000
    assert flops(rows("for j in range(i + 1):\n   y += X[j]")) == 50 * 51 // 2


@pytest.mark.parametrize(
    "loop", ["for s in range(n - 1):\n   y = y / 2 + {} * X[s % 2]", "while y < 100:\n   y = y * 2 + {}"]
)
def test_a_wrong_kernel_is_noticed_in_a_loop_without_a_bound(loop):
    check = QuickCheck(rows(loop.format("X[i]")), CPU)
    assert check.mistake(compile_func(rows(loop.format("X[i]")))) is None
    assert check.mistake(compile_func(rows(loop.format("X[0]"))))


def test_a_while_that_never_ends_is_an_error_after_one_timeout():
    with pytest.raises(Error, match=r"a loop had not ended after [.\d]+ s\. Correct its condition"):
        tune(rows("while y > 0:\n   y += 1"), trials=4, database=None, timeout=0.5, progress=False)
