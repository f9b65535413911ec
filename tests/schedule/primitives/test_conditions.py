"""Blocks under an `if`, or under a loop whose count is loaded, can be moved, inlined and cached."""

from functools import partial

import numpy as np
import pytest

import sketchtune
from sketchtune import Schedule, ScheduleError

SCRIPT = """
def f(L: T.Buffer((6,), "int32"), X: T.Buffer((6, 9), "int32"), Y: T.Buffer((6, 9), "int32")):
    D = T.alloc_buffer((6, 9), "int32")
    for i in range(6):
        {0}
            with T.block("double"):
                vi, vj = T.axis.spatial(6, i), T.axis.spatial(9, j)
                D[vi, vj] = X[vi, vj] * 2
    for i in range(6):
        {1}
            with T.block("add"):
                vi, vj = T.axis.spatial(6, i), T.axis.spatial(9, j)
                Y[vi, vj] = D[vi, vj] + 1
"""
LOOPS = {
    "loaded": "for j in range(L[i]):",
    "triangle": "for j in range(i + 1):",
    "if": "if L[i] > 2:\n          for j in range(9):",
    "plain": "for j in range(9):",
}
STEPS = {
    "inline": lambda sch: sch.compute_inline("double"),
    "compute_at": lambda sch: sch.compute_at("double", sch.get_loops("add")[0]),
    "compute_at inside": lambda sch: sch.compute_at("double", sch.get_loops("add")[1]),
    "reverse_compute_at": lambda sch: sch.reverse_compute_at("add", sch.get_loops("double")[0]),
    "cache_read": lambda sch: sch.cache_read("double", "X", "local"),
    "cache_write": lambda sch: sch.cache_write("add", 0, "local"),
}


def result(call):
    y = np.full((6, 9), -7, "int32")
    call(np.int32([0, 9, 3, 1, 8, 2]), np.arange(54, dtype="int32").reshape(6, 9), y)
    return y.tolist()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "loops", [("loaded",) * 2, ("triangle",) * 2, ("if",) * 2, ("if", "plain"), ("plain", "loaded")]
)
def test_the_step_is_taken_and_keeps_the_result(loops, step):
    func = sketchtune.parse(SCRIPT.format(*map(LOOPS.get, loops)))
    STEPS[step](sch := Schedule(func))
    assert sch.func != func
    assert result(sketchtune.build(sch)) == result(partial(sketchtune.evaluate, func))


def test_a_condition_that_its_own_blocks_change_stays():
    script = SCRIPT.format(LOOPS["plain"], "if Y[i, 0] < 0:\n          for j in range(9):")
    with pytest.raises(ScheduleError, match="under a condition on Y, which changes under it"):
        Schedule(sketchtune.parse(script)).cache_write("add", 0, "local")
