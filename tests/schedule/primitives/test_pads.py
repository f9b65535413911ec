import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError, te
from sketchtune.ir.stmt import If
from tests.programs import assert_computes, assert_multiplies_at_any_size, extents, matmul, sized_matmul

X = te.placeholder((5, 7), name="X")


def over_rows(reducer, term):
    k = te.reduce_axis((0, 7), name="k")
    return Schedule(te.create_prim_func([X, te.compute((5,), lambda i: reducer(term(i, k), axis=k), name="Y")]))


def padded_rows():
    p = te.compute((9, 7), lambda i, j: te.if_then_else(te.all(i >= 1, i < 6), X[i - 1, j], -1.0), name="P")
    return Schedule(te.create_prim_func([X, te.compute((8, 7), lambda i, j: p[i, j] + p[i + 1, j], name="Y")]))


def sums_of_padded_rows(x):
    padded = np.pad(x, ((1, 3), (0, 0)), constant_values=-1)
    return padded[:-1] + padded[1:]


def test_a_padded_product_keeps_its_loops_and_needs_no_condition():
    sch = Schedule(matmul())
    sch.split(sch.get_loops("C")[0], [None, 4])
    sch.pad_einsum("C", [4, 4, 8])
    assert extents(sch, "C") == [3, 4, 12, 16] and not isinstance(sch.get("C").definition.body[0], If)
    assert [extents(sch, name) for name in ("A_pad", "B_pad", "C_pad")] == [[12, 16], [16, 12], [12, 10]]
    assert_computes(sch, np.matmul)


@pytest.mark.parametrize(
    ("reducer", "term", "formula"),
    [
        (te.max, lambda i, k: X[i, k] - 9, lambda x: (x - 9).max(1)),
        (te.sum, lambda i, k: X[i, k] + 1, lambda x: (x + 1).sum(1)),
        (te.sum, lambda i, k: X[i, k] * X[i, 0], lambda x: (x * x[:, :1]).sum(1)),
    ],
)
def test_padded_terms_that_are_not_zero_for_certain_are_skipped(reducer, term, formula):
    sch, x = over_rows(reducer, term), np.ones((5, 7), "float32")
    x[0, 0] = np.inf
    sch.pad_einsum("Y", [4, 4])
    assert_computes(sch, formula, x)


def test_a_diagonal_is_padded_once():
    sch = Schedule(te.create_prim_func([X, te.compute((5,), lambda i: X[i, i], name="Y")]))
    sch.pad_einsum("Y", [4])
    assert extents(sch, "X_pad") == [8]
    assert_computes(sch, np.diagonal)


def test_symbolic_sizes_are_padded_so_that_a_split_needs_no_guard():
    sch = Schedule(sized_matmul())
    sch.pad_einsum("C", [8, 1, 4])
    sch.split(sch.get_loops("C")[0], [None, 8])
    assert not sch.get("C").guard
    assert_multiplies_at_any_size(sch)


def test_only_an_einsum_is_padded():
    with pytest.raises(ScheduleError, match="reindex it first"):
        over_rows(te.sum, lambda i, k: X[i, 6 - k]).pad_einsum("Y", [4, 4])
    with pytest.raises(ScheduleError, match="each of its 3 axes"):
        Schedule(matmul()).pad_einsum("C", [4, 0, 4])


@pytest.mark.parametrize(("depth", "inside", "conditions"), [(0, [5, 7], 0), (1, [9, 7], 2)])
def test_padding_is_filled_first_and_the_inside_loses_its_choice(depth, inside, conditions):
    sch = padded_rows()
    fill = sch.decompose_padding("P", sch.get_loops("P")[depth])
    assert sch.get(fill).name == "P_pad_const" and extents(sch, fill) == [9, 7]
    assert extents(sch, "P") == inside and len(sch.get("P").guard) == conditions
    assert "if_then_else" not in sch.func.script()
    assert_computes(sch, sums_of_padded_rows)


@pytest.mark.parametrize("depth", [0, 1])
def test_padding_is_decomposed_in_the_tiles_of_its_consumer(depth):
    sch = padded_rows()
    sch.compute_at("P", sch.split(sch.get_loops("Y")[0], [None, 3])[0])
    sch.decompose_padding("P", sch.get_loops("P")[depth])
    assert_computes(sch, sums_of_padded_rows)


def test_asking_whether_padding_can_be_decomposed_changes_nothing():
    sch = padded_rows()
    assert [sch.can_decompose_padding(name, sch.get_loops(name)[0]) for name in "PY"] == [True, False]
    assert sch.func == sch.original
