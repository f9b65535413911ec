from random import Random

import numpy as np
import pytest

import sketchtune
from sketchtune import Schedule, ScheduleError, te, workloads
from tests.programs import (
    assert_computes,
    assert_multiplies_at_any_size,
    extents,
    matmul,
    row_sums,
    sized_matmul,
    two_stages,
)


def windowed(reducer, fill, n=5, taps=40, before=3, outputs=2):
    """Windows over a padded vector."""
    a, k = te.placeholder((n,), name="A"), te.reduce_axis((0, taps), "k")
    inside = lambda i: te.all(i >= before, i < before + n)  # noqa: E731
    p = te.compute((taps + outputs - 1,), lambda i: te.if_then_else(inside(i), a[i - before], fill), name="P")
    return te.create_prim_func([a, te.compute((outputs,), lambda i: reducer(p[i + k], k), name="Y")])


def windows_of(a, fill, taps=40, before=3, outputs=2):
    padded = np.pad(a, (before, taps + outputs - 1 - before - len(a)), constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, taps)


def with_zeros_between(outputs, taps, stride, dilation=1, shift=0):
    """A transposed convolution, and the same in NumPy."""
    size = (outputs + (taps - 1) * dilation + shift) // stride + 1
    a, w, k = te.placeholder((size,), name="A"), te.placeholder((taps,), name="W"), te.reduce_axis((0, taps), "k")

    def element(i):
        at = i + k * dilation + shift
        return te.sum(te.if_then_else(at % stride == 0, a[at // stride], 0) * w[k], k)

    def formula(a, w):
        spread = np.kron(a, np.eye(1, stride, dtype=a.dtype)[0])
        return np.array([spread[i + shift :: dilation][:taps] @ w for i in range(outputs)])

    return te.create_prim_func([a, w, te.compute((outputs,), element, name="Y")]), formula


def test_splitting_an_axis_removes_its_division():
    a = te.placeholder((3,), name="A")
    sch = Schedule(te.create_prim_func([a, te.compute((12,), lambda i: a[i // 4] + i % 4, name="Y")]))
    sch.split_axis("Y", 0, 4)
    assert extents(sch, "Y") == [3, 4] and "//" not in sch.func.script() and "%" not in sch.func.script()
    assert_computes(sch, lambda a: (a[:, None] + np.arange(4)).ravel())


def test_a_ragged_split_has_a_guard_that_later_steps_keep():
    sch = Schedule(matmul())
    sch.split_axis("C", 2, 4, ragged=True)
    sch.split_axis("C", 0, 5, ragged=True)
    sch.reorder_axes("C", [2, 0, 4, 1, 3])
    assert extents(sch, "C") == [10, 3, 4, 5, 4] and len(sch.get("C").guard) == 2
    assert_computes(sch, np.matmul)


@pytest.mark.parametrize(("reducer", "fill", "formula"), [(te.sum, 0.0, np.sum), (te.max, -np.inf, np.max)])
def test_a_window_is_trimmed_to_the_taps_that_can_meet_the_image(reducer, fill, formula):
    sch = Schedule(windowed(reducer, fill))
    sch.trim_axis("Y", 1)
    assert extents(sch, "Y") == [2, 6]
    assert_computes(sch, lambda a: formula(windows_of(a, fill), axis=1))


@pytest.mark.parametrize(("reducer", "fill"), [(te.sum, 1.0), (te.max, 0.0), (te.min, -np.inf)])
def test_padding_that_counts_is_not_trimmed(reducer, fill):
    with pytest.raises(ScheduleError, match="has no terms along v_k that a condition rules out"):
        Schedule(windowed(reducer, fill)).trim_axis("Y", 1)


def test_a_phase_keeps_only_the_taps_that_meet_no_inserted_zero():
    rng = Random(0)
    for _ in range(12):
        stride, taps = rng.randint(2, 5), rng.randint(2, 9)
        dilation = rng.choice([1, 1, stride + 1, 2 * stride - 1])
        func, formula = with_zeros_between(rng.randint(6, 13), taps, stride, dilation, rng.randrange(6))
        sch = Schedule(func)
        if is_split := rng.random() < 0.7:
            sch.split_axis("Y", 0, stride, ragged=True)
        sch.trim_axis("Y", 1 + is_split)
        assert extents(sch, "Y")[-1] == -(-taps // stride) and "if_then_else" not in sch.func.script()
        assert_computes(sch, formula)


def test_a_dilation_that_shares_a_factor_with_the_stride_is_not_trimmed():
    with pytest.raises(ScheduleError, match="has no terms"):
        Schedule(with_zeros_between(8, 4, stride=4, dilation=2)[0]).trim_axis("Y", 1)


def test_an_unrolled_sum_is_an_expression_that_can_be_inlined():
    sch = Schedule(matmul(k=3, relu=True))
    sch.compute_inline(sch.unroll_axis("C", 2))
    assert not sch.func.root.allocs
    assert_computes(sch, lambda a, b: np.maximum(a @ b, 0))


def test_one_of_two_reduction_axes_unrolls_into_the_term():
    sch = Schedule(row_sums(n=12))
    sch.split_axis("S", 1, 3)
    sch.unroll_axis("S", 2)
    assert extents(sch, "S") == [5, 4]
    assert_computes(sch, lambda a: a.sum(1))


def test_an_unrolled_spatial_axis_gives_sibling_sums_and_a_block_that_gathers_them():
    sch = Schedule(matmul(n=3))
    gather = sch.unroll_axis("C", 1)
    assert (extents(sch, "C"), extents(sch, gather)) == ([12, 14], [12, 3])
    assert [buffer.name for buffer in sch.func.root.allocs] == ["C_0", "C_1", "C_2"]
    sch.trace.apply_to_schedule(replayed := Schedule(sch.original))
    assert_computes(replayed, np.matmul)


def test_a_sum_of_half_floats_is_not_unrolled_into_an_expression():
    func = sketchtune.parse(row_sums(n=3).script().replace("float32", "float16"))
    with pytest.raises(ScheduleError, match="would round at each term"):
        Schedule(func).unroll_axis("S", 1)


def test_the_terms_of_an_ordered_reduction_keep_their_order():
    last = te.comm_reducer(lambda old, new: old * 2 + new, lambda dtype: te.const(0, dtype))
    a, p, q = te.placeholder((2, 3), name="A"), te.reduce_axis((0, 2), "p"), te.reduce_axis((0, 3), "q")
    sch = Schedule(te.create_prim_func([a, te.compute((), lambda: last(a[p, q], [p, q]), name="Y")]))
    with pytest.raises(ScheduleError, match="must keep their order"):
        sch.reorder_axes("Y", [len(extents(sch, "Y")) - n - 1 for n in range(len(extents(sch, "Y")))])


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("split_axis", (3, 2), "give the position of one"),
        ("split_axis", (0, 0), "a factor that divides it"),
        ("reorder_axes", ([0, 0, 1],), "list each once"),
        ("reorder_axes", (1,), "must be a list"),
        ("trim_axis", (0,), "choose a reduction axis"),
        ("unroll_axis", (0,), "more than 16 steps"),
    ],
)
def test_bad_arguments_are_refused(name, args, message):
    with pytest.raises(ScheduleError, match=message):
        getattr(Schedule(matmul(m=20)), name)("C", *args)


def test_a_block_that_shares_its_loops_keeps_its_axes():
    sch = sketchtune.Schedule(two_stages())
    sch.compute_at("B", sch.get_loops("C")[0])
    with pytest.raises(ScheduleError, match="shares its loops"):
        sch.split_axis("B", 0, 2)


@pytest.mark.parametrize(
    ("index_map", "loops"),
    [(lambda i, j, k: (i * 10 + j, k), [120, 14]), (lambda i, j, k: (k // 4, j, i, k % 4), [4, 10, 12, 4])],
)
def test_a_map_of_a_blocks_axes_gives_it_new_loops(index_map, loops):
    sch = Schedule(matmul())
    sch.transform_block_layout("C", index_map)
    assert extents(sch, "C") == loops
    assert_computes(sch, np.matmul)


def test_a_map_of_symbolic_axes_is_right_at_any_size():
    sch = Schedule(sized_matmul())
    sch.transform_block_layout("C", lambda i, j, k: (i // 4, k // 2, i % 4 * 6 + j, k % 2))
    assert_multiplies_at_any_size(sch)


@pytest.mark.parametrize(
    ("index_map", "message"),
    [
        (lambda i, j, k: (i, j * 14 + k), "two kinds apart"),
        (lambda i, j, k: (i + j, k), "place of its own"),
        (lambda i, j, k: (i, j, 13 - k), "where its init runs"),
    ],
)
def test_a_map_that_would_change_a_reduction_is_refused(index_map, message):
    with pytest.raises(ScheduleError, match=message):
        Schedule(matmul()).transform_block_layout("C", index_map)


def test_a_reduction_of_one_term_cannot_be_shifted_past_its_init():
    sch = Schedule(workloads.get("GMM", m=4, n=4, k=1))
    with pytest.raises(ScheduleError, match="where its init runs"):
        sch.transform_block_layout("Z", lambda b, i, j, k: (b, i, j, k + 1))


def test_reordering_a_blocks_variables_leaves_its_loops():
    sch = Schedule(matmul())
    loops = sch.get_loops("C")
    sch.reorder_block_iter_var("C", [2, 0, 1])
    assert [axis.var.extent for axis in sch.get("C").definition.axes] == [14, 12, 10]
    assert [sch.get(loop).extent for loop in loops] == [12, 10, 14]
    assert_computes(sch, np.matmul)


def test_the_init_and_the_update_of_a_decomposed_reduction_take_maps_of_their_own():
    sch = Schedule(matmul())
    sch.decompose_reduction("C", sch.get_loops("C")[0])
    sch.transform_block_layout("C_init", lambda i, j: (i * 10 + j,))
    sch.transform_block_layout("C_update", lambda i, j, k: (k, j, i))
    assert (extents(sch, "C_init"), extents(sch, "C_update")) == ([120], [14, 10, 12])
    assert_computes(sch, np.matmul)
