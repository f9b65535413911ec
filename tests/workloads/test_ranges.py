"""The built-in workloads with ranges, under candidates of the rules, against the same workload at a fixed size."""

from random import Random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sketchtune
from sketchtune import Error, workloads
from tests.builder.building import fenced
from tests.dot_products import x86
from tests.programs import inputs_of

WINDOWS = ("kernel", "stride", "padding", "dilation", "groups", "factor", "tile")


def assert_agrees(ranged, fixed_at, values, sketch=None, **tolerance):
    sch = (sketch or Random(0).choice(sketchtune.design_space(ranged))).sample(0)
    kernel = sketchtune.build(sch)
    for value in values:
        inputs = inputs_of(fixed := fixed_at(value))
        results = kernel(*map(fenced, inputs)), sketchtune.evaluate(fixed, *inputs)
        assert_allclose(*(np.asarray(result, "float64") for result in results), **tolerance)


@pytest.mark.parametrize("name", workloads.names())
def test_each_workload_takes_ranges(name):
    free = [size for size in workloads.sizes(name) if size not in WINDOWS]
    small = {size: min(value, 8 if size in free else 3) for size, value in workloads.sizes(name).items()}
    small |= {"groups": 2} if small.get("groups", 1) > 1 else {}
    ranged = workloads.get(name, **small | dict.fromkeys(free[:2], range(5, 12)))

    def fixed_at(value):
        return workloads.get(name, **small | dict.fromkeys(free[:2], value))

    assert_agrees(ranged, fixed_at, (11, 5), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_are_summed_up_to_the_size(dtype):
    def at(size):
        return workloads.get("GMM", m=size, n=20, k=size, dtype=dtype)

    assert_agrees(at(range(1, 20)), at, (19, 3))


@x86
def test_int8_dot_products_stop_at_the_size():
    def at(size):
        return workloads.get("GMM", m=size, n=32, k=size, dtype="int8")

    sketches = sketchtune.design_space(ranged := at(range(1, 40)))
    sketch = next(each for each in sketches if "tensorize" in str(each.sample(0).trace))
    assert_agrees(ranged, at, (39, 5, 1), sketch)


def test_einsum_names_each_range_after_its_subscript():
    rows, terms = range(9), range(1, 6)
    kernel = sketchtune.build(workloads.einsum("...ik,kj->...ij", (range(1, 3), rows, terms), (terms, 3)))
    a, b = np.ones((2, 7, 4), "float32"), np.ones((4, 3), "float32")
    assert_array_equal(kernel(a, b), a @ b)
    with pytest.raises(Error, match=r"k in range\(1, 6\)"):
        kernel(np.ones((2, 7, 6), "float32"), np.ones((6, 3), "float32"))
    with pytest.raises(Error, match=r"subscript k is range\(1, 7\) long in operand B"):
        workloads.einsum("ik,kj->ij", (2, terms), (range(1, 7), 3))


@pytest.mark.parametrize(
    ("sizes", "error"),
    [({"kernel": range(1, 4)}, "cannot be a range"), ({"h": range(4)}, "1 or more"), ({"h": range(4, 4)}, "1 or more")],
)
def test_a_range_that_makes_no_sense_is_refused(sizes, error):
    with pytest.raises(Error, match=error):
        workloads.get("C2D", **sizes)
