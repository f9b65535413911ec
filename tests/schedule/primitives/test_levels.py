import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness.dequantised import Product
from sketchtune import Schedule, ScheduleError, te, workloads
from sketchtune.analysis.access import writes
from tests.fuzz.contractions import check


def inlined(product):
    sch = Schedule(product.program())
    sch.compute_inline("A")
    sch.compute_inline("W")
    return sch


@pytest.mark.parametrize(("dtype", "run", "length"), [("int32", 1, 5), ("uint8", 4, 20), ("int16", 3, 12)])
def test_levels_come_back_from_their_words_though_the_last_is_not_full(dtype, run, length):
    x = te.placeholder((3, 37), "int8", "x")
    sch = Schedule(te.create_prim_func([x, te.compute((3, 37), lambda i, k: ((x[i, k] & 7) - 9) * 0.5, "y")]))
    (words,) = writes(sch.get(sch.pack_bits("y", 0, 1, dtype, run)).definition)
    assert (words.shape, words.dtype) == ((3, length), dtype)
    given = np.random.default_rng(0).integers(-128, 128, (3, 37), "int8")
    assert_array_equal(sketchtune.build(sch)(given), ((given & 7) - 9) * 0.5)


def test_both_zero_points_leave_an_integer_product():
    a, b, z = (te.placeholder(shape, "uint8") for shape in ((5, 9), (9, 7), (7,)))
    k = te.reduce_axis((0, 9))

    def element(i, j):
        return te.sum((a[i, k].astype("int32") - 3) * (b[k, j].astype("int32") - z[j].astype("int32")), k)

    sch = Schedule(te.create_prim_func([a, b, z, te.compute((5, 7), element, "y")]))
    for side in (0, 1):
        sch.factor_zero_point("y", side)
    check(sch, 0)
    with pytest.raises(ScheduleError, match="a byte less a zero point"):
        sch.factor_zero_point("y", 0)


def test_scales_leave_a_sum_only_if_both_factors_are_levels_and_no_scale_changes_with_each_term():
    for product in (Product(2, 4, 64, "float32", 4, 64), Product(2, 4, 64, "int8", 4, 32)):
        with pytest.raises(ScheduleError, match="two levels and their scales"):
            inlined(product).factor_scales("Y")
    (sch := inlined(product)).split_axis("Y", 2, 32)
    (sums,) = writes(sch.get(sch.factor_scales("Y")).definition)
    assert (sums.shape, sums.dtype) == ((2, 4, 2), "int32")


def test_a_padding_that_its_levels_cannot_stand_for_is_refused():
    x = te.placeholder((8,), "uint8")
    pad = te.compute((9,), lambda i: te.if_then_else(i > 0, (x[i - 1].astype("int32") + 1) * 0.5, 0), "pad")
    sch = Schedule(te.create_prim_func([x, te.compute((8,), lambda i: pad[i] + pad[i + 1])]))
    with pytest.raises(ScheduleError, match="whose type holds their zero point"):
        sch.pad_levels("pad")


def test_floats_have_no_bits_to_pack_and_no_scales_to_fold():
    with pytest.raises(ScheduleError, match="no integer of at most 8 bits"):
        Schedule(workloads.get("GMM")).pack_bits("Z", 0, 1, "int32")
    with pytest.raises(ScheduleError, match="rounds no sum of integers"):
        Schedule(Product(2, 4, 64, "float32", 4, 64).program()).fold_scales("W")
