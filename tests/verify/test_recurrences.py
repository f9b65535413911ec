"""A stable recurrence is checked to its last step, though its magnitudes overflow. An unstable one is refused."""

import pytest

import sketchtune
from sketchtune import Error, Target, parse
from sketchtune.builder import compile_func
from sketchtune.runner.quick import QuickCheck

pytestmark = pytest.mark.filterwarnings("ignore:.*no working record")
CPU = Target("cpu")

STABLE = {
    "moving average": "a += 0.1 * (x - a)",
    "kahan sum": "y = x - b; t = a + y; b = (t - a) - y; a = t",
    "two poles": "y = x + 1.8 * a - 0.9 * b; b = a; a = y",
    "kalman": "b += 0.01; g = b / (b + 0.1); a += g * (x - a); b *= 1 - g",
    "leapfrog": "b -= 0.1 * a; a += 0.1 * b",
    "dying away": "y = 1.8 * a - 0.9 * b; b = a; a = y",
}


def recurrence(step, steps=3000, result="a"):
    return parse(f"""
def f(X: T.Buffer((8, {steps})), Y: T.Buffer((8, {steps}))):
    for i in range(8):
        a = X[i, 0]
        b = 0.0
        for j in range({steps}):
            x = X[i, j]
            {step}
            Y[i, j] = {result}
""")


@pytest.mark.parametrize("name", STABLE)
def test_a_stable_recurrence_compiles_and_a_fault_in_its_last_step_is_noticed(name):
    sketchtune.compile(func := recurrence(STABLE[name]), database=None)
    check, wrong = QuickCheck(func, CPU), recurrence(STABLE[name], result="a * 1.02 + 0.01 if j == 2999 else a")
    assert check.mistake(compile_func(func)) is None
    assert ", 2999] is" in check.mistake(compile_func(wrong))


@pytest.mark.parametrize("steps", [300, 1500])
def test_magnitudes_that_are_huge_or_overflow_late_leave_no_step_unchecked(steps):
    check = QuickCheck(recurrence(average := STABLE["moving average"], steps), CPU)
    assert check.mistake(compile_func(recurrence("a = 0.9 * a + 0.1 * x", steps))) is None
    assert check.mistake(compile_func(recurrence(average, steps, f"a * 1.02 if j == {steps - 1} else a")))


def test_a_chaotic_recurrence_is_refused():
    with pytest.raises(Error, match="lost in rounding errors"):
        QuickCheck(recurrence("b = 3.9 * b * (1 - b) + 0.001 * T.sin(x) * T.sin(x)", result="b"), CPU)
