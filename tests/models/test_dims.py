"""Arithmetic on sizes agrees with arithmetic on their values, and never answers for only a part of a range."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from sketchtune.ir import polynomials
from sketchtune.ir.index import Index
from sketchtune.ir.sizes import value_at
from sketchtune.models.dims import (
    Dim,
    Undecided,
    bounds,
    index_of,
    maximum,
    minimum,
    ranged,
    reshaped_element,
    sizes_in,
)

RANGES = {"a": range(1, 6), "b": range(4), "c": range(3, 12, 4)}
SIZES = {name: ranged(name, values) for name, values in RANGES.items()}
POINTS = [dict(zip(RANGES, values)) for values in itertools.product(*RANGES.values())]
OPERATIONS = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum


def random_formula(rng, depth=3):
    """Return a function of the sizes by name. Its divisors are positive."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([*RANGES, *RANGES, -3, 0, 1, 2, 4])
        return lambda sizes: sizes.get(leaf, leaf)
    operation, left, right = rng.choice(OPERATIONS), random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    if operation in (operator.floordiv, operator.mod):
        return lambda sizes: operation(left(sizes), maximum(right(sizes), 1))
    return lambda sizes: operation(left(sizes), right(sizes))


def at(size, point):
    values = dict(zip(sizes_in(*SIZES.values()), (point["c"] // 4, point["a"], point["b"])))
    return value_at(index_of(size), values)


def test_values_bounds_and_comparisons_are_those_of_the_numbers():
    rng = random.Random(0)
    for _ in range(200):
        formula = random_formula(rng)
        size, wanted = formula(SIZES), [formula(point) for point in POINTS]
        assert [at(size, point) for point in POINTS] == wanted, size
        assert bounds(size) == (min(wanted), max(wanted)), size
        assert [eval(repr(size), dict(point)) for point in POINTS] == wanted, size
        assert (size == wanted[0]) == (len(set(wanted)) == 1), size
        if len(answers := {value < 3 for value in wanted}) == 1:
            assert {size < 3} == answers, size
        else:
            with pytest.raises(Undecided):
                operator.lt(size, 3)


def test_products_have_one_form_and_divide_exactly():
    a, b, c = SIZES.values()
    assert (a * (b + c) * 384).expr == (c * 32 * a * 12 + b * a * 384).expr
    assert (a * (a + b) * 384 // (12 * (b + a))).expr == (32 * a).expr
    assert a * c % c == 0 and (c + 1) % 4 == 0


def test_two_strides_give_the_form_of_their_product():
    height = ranged("height", range(1, 99))
    assert (((height + 1) // 2 + 1) // 2).expr == ((height + 3) // 4).expr


@pytest.mark.parametrize("use", [int, float, range, bool, math.sqrt, lambda n: [0, 1, 2, 3][n], lambda n: max(n, 2)])
def test_a_size_is_never_taken_for_a_number(use):
    with pytest.raises(Undecided, match=r"b in 0\.\.3"):
        use(SIZES["b"])


def test_ranges_too_large_to_try_are_bounded_safely():
    n = ranged("n", range(1, 2 * polynomials.MAX_POINTS))
    lo, hi = bounds(n - n // 2)
    assert lo <= 1 and hi >= polynomials.MAX_POINTS
    assert bounds(n * SIZES["a"] - n) == (0, 4 * (2 * polynomials.MAX_POINTS - 1))


def test_a_reshape_finds_the_element_that_numpy_does():
    rng, point = random.Random(0), {"a": 2, "b": 3, "c": 7}
    for _ in range(60):
        factors = rng.choices([*SIZES.values(), 1, 2, 3], k=4)
        shapes = []
        for order in (factors, rng.choice([factors, rng.sample(factors, 4)])):
            cuts = [0, *sorted(rng.choices(range(5), k=rng.randrange(4))), 4]
            shapes.append([math.prod(order[start:end]) for start, end in itertools.pairwise(cuts)])
        old, new = ([at(size, point) for size in shape] for shape in shapes)
        place = np.unravel_index(position := rng.randrange(math.prod(new)), new)
        found = reshaped_element([Index(int(i)) for i in place], shapes[1], shapes[0])
        assert [at(Dim(index), point) for index in found] == list(np.unravel_index(position, old)), shapes
