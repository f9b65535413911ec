"""A program's own test for NaN, where the reference computes only a sample."""

import numpy as np

from sketchtune import te
from sketchtune.ir.evaluator.machine import Machine
from sketchtune.verify.evaluate import evaluate


def test_both_sides_of_a_test_for_nan_are_one_value(monkeypatch):
    """A sum that is computed on demand may differ in its last bit from one time to the next, as each load does here."""
    x = te.placeholder((3,), name="x")
    func = te.create_prim_func([x, te.compute((3,), lambda i: x[i] != x[i])])
    load, factors = Machine.load, iter(np.float32(1 + 1e-6 * np.arange(9)))

    def unsteady(*arguments):
        return (number := load(*arguments))._replace(value=number.value * next(factors))

    monkeypatch.setattr(Machine, "load", unsteady)
    evaluate(func, np.float32([1, np.nan, 2]), found := np.zeros(3, bool))
    assert found.tolist() == [False, True, False]
