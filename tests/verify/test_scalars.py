"""The reference runs loops with scalar accumulators as whole arrays, and keeps each value that a scalar carries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sketchtune import parse
from sketchtune.ir.evaluator import numbers
from sketchtune.verify.evaluate import evaluate, evaluate_elements


def random(*shapes):
    return [np.random.default_rng(seed).random(shape, "float32") for seed, shape in enumerate(shapes)]


def never_natively(stmt, machine):
    pytest.fail("the whole nest was run as native code")


@pytest.mark.parametrize(
    "row",
    [
        "for j in range(300):\n   s = 0.0\n   for k in range(400):\n    s += A[i, k] * B[k, j]\n   C[i, j] = s",
        "for j in range(300):\n   C[i, j] = 0.0\n   for k in range(400):\n    C[i, j] += A[i, k] * B[k, j]",
        "for j in range(300):\n   C[i, j] = 0.0\n  for k, j in T.grid(400, 300):\n   C[i, j] += A[i, k] * B[k, j]",
    ],
)
def test_a_product_in_plain_loops_is_one_matrix_product(row, monkeypatch):
    params = "A: T.Buffer((200, 400)), B: T.Buffer((400, 300)), C: T.Buffer((200, 300))"
    func, (a, b), products = (
        parse(f"def f({params}):\n for i in range(200):\n  {row}"),
        random((200, 400), (400, 300)),
        [],
    )
    monkeypatch.setattr(numbers, "_matmul", lambda x, y: products.append(x.shape) or x @ y)
    assert_allclose(evaluate_elements(func, [a, b], wide=True, native=never_natively)["C"].value, a @ b, 1e-5)
    assert len(products) == 1


def test_only_the_sampled_rows_of_a_search_are_computed(monkeypatch):
    func = parse("""
def f(X: T.Buffer((50000, 32)), C: T.Buffer((16, 32)), L: T.Buffer(50000, "int32")):
    for i in range(50000):
        best = 1e30
        label = 0
        for c in range(16):
            distance = 0.0
            for d in range(32):
                distance += (X[i, d] - C[c, d]) * (X[i, d] - C[c, d])
            if distance < best:
                best = distance
                label = c
        L[i] = label
""")
    (x, c), rows, sums = random((50000, 32), (16, 32)), np.array([0, 7, 1234, 49999]), []
    monkeypatch.setattr(numbers, "_matmul", lambda a, b: sums.append(len(a)) or a @ b)
    found = evaluate_elements(func, [x, c], {"L": rows}, wide=True, native=never_natively)["L"].value
    assert (found == ((x[rows, None] - c) ** 2).sum(2).argmin(1)).all()
    assert sum(sums) == 4 * 16


@pytest.mark.parametrize(
    "loops",
    [
        "for i in range(8):\n  Y[i] = s\n  s = X[i]",
        "for i in range(8):\n  if X[i] > 0.5:\n   s = X[i]\n  Y[i] = s",
        "for i in range(8):\n  s = X[i]\n  Y[i] = s\n Y[0] = s",
        "for t in range(2):\n  Y[t] = s\n  for i in range(2, 8):\n   s = X[i]\n   Y[i] = s",
        "for i in range(8):\n  for j in range(i % 3):\n   s = X[i]\n  Y[i] = s",
        "for i in range(8):\n  s = X[i]\n  Y[i] = s\n s = 2.0\n for i in range(8):\n  s += X[i]\n  Y[i] += s",
    ],
)
def test_a_scalar_keeps_a_value_that_is_read_later(loops):
    func, (x,) = parse(f"def f(X: T.Buffer(8), Y: T.Buffer(8)):\n s = 3.0\n {loops}"), random(8)
    evaluate(func, x, expected := np.zeros(8, "float32"))
    assert_allclose(evaluate_elements(func, [x, np.zeros(8, "float32")])["Y"].value, expected, 1e-6)
