import numpy as np
import pytest

import sketchtune
from sketchtune import Schedule, ScheduleError, parse, te
from tests.programs import assert_computes, extents, matmul, two_stages

VIEWED = """
def f(A: T.Buffer((4, 8)), C: T.Buffer((4, 8))):
    B = T.alloc_buffer((4, 8))
    for i, j in T.grid(4, 8):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj]
    for i in range(4):
        with T.block("C"):
            vi = T.axis.spatial(4, i)
            row = T.match_buffer(B[vi, 0:8], (8,))
            for j in range(8):
                C[vi, j] = row[j]
"""


def test_a_write_cache_after_an_uneven_split_stays_inside_its_buffer():
    sch = Schedule(two_stages())
    outer, _ = sch.split(sch.get_loops("C")[0], [None, 32])
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), outer)
    a, memory = np.arange(70, dtype="float32"), np.full(100, -1, "float32")
    sketchtune.build(sch)(a, memory[:70])
    np.testing.assert_array_equal(memory, [*(a * 2 + 1), *[-1] * 30])


def test_a_write_cache_inside_an_outer_reduction_loop_keeps_the_partial_sums():
    sch = Schedule(matmul())
    i, j, k = sch.get_loops("C")
    k_outer, k_inner = sch.split(k, [None, 4])
    sch.reorder(k_outer, i, j, k_inner)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), i)
    assert_computes(sch, np.matmul)


def test_a_write_cache_copies_back_only_what_was_written():
    sch = Schedule(parse(two_stages(8).script().replace("C[v_i] =", "T.where(i < 5)\n            C[v_i] =")))
    sch.cache_write("C", 0, "local")
    c = np.full(8, 9, "float32")
    sketchtune.build(sch)(np.zeros(8, "float32"), c)
    assert c.tolist() == [1] * 5 + [9] * 3


def test_a_tensor_that_is_used_as_an_index_can_be_cached():
    table, where = te.placeholder((9,), name="table"), te.placeholder((20,), "int32", name="where")
    sch = Schedule(te.create_prim_func([table, where, te.compute((20,), lambda i: table[where[i]], name="C")]))
    outer, _ = sch.split(sch.get_loops("C")[0], [None, 8])
    for position in (0, 1):
        sch.compute_at(sch.cache_read("C", position, "local"), outer)
    assert extents(sch, "table_local") == [3, 9] and extents(sch, "where_local") == [3, 8]
    assert_computes(sch, lambda t, w: t[w], np.arange(9, dtype="float32") ** 2, np.arange(20, dtype="int32") * 7 % 9)


def test_a_matrix_that_is_multiplied_by_itself_can_be_cached():
    a, k = te.placeholder((7, 7), name="A"), te.reduce_axis((0, 7), name="k")
    sch = Schedule(te.create_prim_func([a, te.compute((7, 7), lambda i, j: te.sum(a[i, k] * a[k, j], k), name="C")]))
    sch.compute_at(sch.cache_read("C", 0, "local"), sch.get_loops("C")[1])
    assert_computes(sch, lambda a: a @ a)


def test_a_running_sum_cannot_be_read_through_a_cache():
    sch = Schedule(matmul())
    sch.decompose_reduction("C", sch.get_loops("C")[0])
    with pytest.raises(ScheduleError, match="finished values of C"):
        sch.cache_read("C_update", "C", "local")


def test_a_buffer_index_out_of_range_lists_the_buffers():
    with pytest.raises(ScheduleError, match="0: A, 1: B"):
        Schedule(matmul()).cache_read("C", 2, "local")


def test_a_layout_that_pads_keeps_the_result():
    sch = Schedule(two_stages())
    sch.transform_layout("B", ("write", 0), lambda i: (i % 16, i // 16))
    assert sch.func.root.allocs[0].shape == (16, 5)
    assert_computes(sch, lambda a: a * 2 + 1)


def test_callers_pass_the_declared_layout_after_a_parameters_is_changed():
    sch = Schedule(matmul())
    sch.transform_layout("C", "B", lambda k, j: (j, k))
    sch.transform_layout("C", ("write", 0), lambda i, j: (j, i))
    assert [buffer.shape for buffer in sch.func.root.allocs] == [(10, 14), (10, 12)]
    assert_computes(sch, np.matmul)


@pytest.mark.parametrize("index_map", [lambda i: i // 2, lambda i: i - 1, lambda i, j: (j, i), lambda i: i * i])
def test_a_layout_must_give_each_element_a_place(index_map):
    with pytest.raises(ScheduleError, match="map must"):
        Schedule(two_stages()).transform_layout("B", ("write", 0), index_map)


def test_scope_and_alignment_change_no_value():
    sch = Schedule(matmul(relu=True))
    sch.set_scope("C", 0, "local")
    sch.storage_align("C", 0, axis=0, factor=16, offset=1)
    assert 'scope="local"' in sch.func.script()
    assert_computes(sch, lambda a, b: np.maximum(a @ b, 0))


def test_another_dtype_rounds_and_carries_over_to_views():
    sch = Schedule(parse(VIEWED))
    sch.unsafe_set_dtype("B", 0, "float16")
    assert sch.get("C").definition.views[0].dtype == "float16"
    assert_computes(sch, lambda a: a.astype("float16"), np.linspace(0, 1, 32, dtype="float32").reshape(4, 8))


def test_a_read_cache_of_another_dtype_converts_while_loading():
    sch = Schedule(two_stages())
    sch.unsafe_set_dtype(sch.cache_read("B", 0, "local"), 0, "int32")
    assert_computes(sch, lambda a: np.trunc(a) * 2 + 1, np.linspace(-9, 9, 70, dtype="float32"))


@pytest.mark.parametrize(("block", "position", "cause"), [("C", 0, "a parameter"), ("B", 1, "no write buffer 1")])
def test_only_an_intermediate_can_change_its_dtype(block, position, cause):
    with pytest.raises(ScheduleError, match=cause):
        Schedule(two_stages()).unsafe_set_dtype(block, position, "float16")


@pytest.mark.parametrize(("reader", "loops"), [("C", [4, 8]), ("D", [32])])
def test_readers_inside_and_outside_a_producers_loop_get_copies_of_their_own(reader, loops):
    a = te.placeholder((32,), name="A")
    b = te.compute((32,), lambda i: a[i] * 2, name="B")
    c = te.compute((32,), lambda i: b[i] + 1, name="C")
    sch = Schedule(te.create_prim_func([a, te.compute((32,), lambda i: c[i] * b[31 - i], name="D")]))
    sch.reverse_compute_at("C", sch.split(sch.get_loops("B")[0], [None, 8])[0])
    copy = sch.cache_read(reader, "B", "global")
    assert extents(sch, copy) == loops and [sch.get(each).name for each in sch.get_consumers(copy)] == [reader]
    assert_computes(sch, lambda a: (a * 2 + 1) * a[::-1] * 2)


def test_an_update_in_place_runs_in_a_cache():
    sch = Schedule(matmul())
    i, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    sch.decompose_reduction("C", i)
    copies = sch.cache_inplace(tile := sch.blockize(j), "C", "local")
    assert [extents(sch, copy) for copy in copies] == [[12, 14, 1, 10]] * 2
    assert_computes(sch, np.matmul)
    with pytest.raises(ScheduleError, match="use cache_read"):
        sch.cache_inplace(tile, "A", "local")


def test_the_last_indices_of_a_layout_may_have_names():
    sch = Schedule(matmul())
    sch.transform_layout("C", "B", lambda *rest, j: [j // 4, *rest, j % 4])
    assert sch.func.root.allocs[0].shape == (3, 14, 4)
    assert_computes(sch, np.matmul)
