import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError, parse, te
from tests.programs import assert_computes, extents, matmul, two_stages

OVERWRITTEN = """
def f(A: T.Buffer((8,)), C: T.Buffer((8,))):
    B = T.alloc_buffer((8,))
    for i in range(8):
        with T.block("B"):
            v = T.axis.spatial(8, i)
            B[v] = A[v] * 2
    for i in range(8):
        with T.block("A"):
            v = T.axis.spatial(8, i)
            A[v] = 0
    for i in range(8):
        with T.block("C"):
            v = T.axis.spatial(8, i)
            C[v] = B[v] + 1
"""


def test_compute_at_under_an_uneven_split_skips_nothing():
    sch = Schedule(matmul(70, 9, 5, relu=True))
    outer, _ = sch.split(sch.get_loops("D")[0], [None, 32])
    sch.compute_at("C", outer)
    sch.decompose_reduction("C", sch.get_loops("C")[1])
    sch.parallel(outer)
    assert extents(sch, "C_update") == [3, 32, 9, 5]
    assert_computes(sch, lambda a, b: np.maximum(a @ b, 0))


def test_reverse_compute_at_under_an_uneven_split_skips_nothing():
    sch = Schedule(matmul(70, 9, 5, relu=True))
    _, inner = sch.split(sch.get_loops("C")[0], [None, 32])
    middle, _ = sch.split(inner, [None, 5])
    sch.reverse_compute_at("D", middle)
    assert extents(sch, "D") == [3, 7, 5, 9]
    assert_computes(sch, lambda a, b: np.maximum(a @ b, 0))


def padded():
    a = te.placeholder((10,), name="A")
    b = te.compute((10,), lambda i: a[i] * 2, name="B")
    c = te.compute((16,), lambda i: te.if_then_else(te.all(i >= 3, i < 13), b[i - 3], 7), name="C")
    return te.create_prim_func([a, c]), lambda a: np.pad(a * 2, 3, constant_values=7)


def concatenated():
    a = te.placeholder((10,), name="A")
    b = te.compute((10,), lambda i: a[i] * 2, name="B")
    c = te.compute((20,), lambda i: te.if_then_else(i < 10, a[i], b[i - 10]), name="C")
    return te.create_prim_func([a, c]), lambda a: np.concatenate([a, a * 2])


@pytest.mark.parametrize("program", [padded, concatenated])
def test_a_consumer_larger_than_its_producer_takes_it_in_but_cannot_move_to_it(program):
    func, formula = program()
    sch = Schedule(func)
    with pytest.raises(ScheduleError, match="would miss elements"):
        sch.reverse_compute_at("C", sch.get_loops("B")[0])
    with pytest.raises(ScheduleError):
        sch.reverse_compute_inline("C")
    inlined = sch.copy()
    inlined.compute_inline("B")
    sch.compute_at("B", sch.split(sch.get_loops("C")[0], [None, 6])[0])
    assert_computes(sch, formula)
    assert_computes(inlined, formula)


def test_a_stencils_producer_gets_a_halo_and_each_thread_its_own():
    a = te.placeholder((66,), name="A")
    b = te.compute((66,), lambda i: a[i] * 2, name="B")
    sch = Schedule(te.create_prim_func([a, te.compute((64,), lambda i: b[i] + b[i + 2], name="C")]))
    outer, _ = sch.split(sch.get_loops("C")[0], [None, 8])
    sch.parallel(outer)
    sch.compute_at("B", outer)
    assert extents(sch, "B") == [8, 10]
    assert_computes(sch, lambda a: 2 * (a[:-2] + a[2:]))


def test_compute_at_into_a_vectorised_loop():
    sch = Schedule(matmul(5, 11, 3, relu=True))
    sch.vectorize(j := sch.get_loops("D")[1])
    sch.compute_at("C", j)
    assert_computes(sch, lambda a, b: np.maximum(a @ b, 0))


def test_a_reduction_can_follow_its_producers_tiles():
    a, k = te.placeholder((4, 70), name="A"), te.reduce_axis((0, 70), name="k")
    b = te.compute((4, 70), lambda i, j: a[i, j] * 2, name="B")
    sch = Schedule(te.create_prim_func([a, te.compute((4,), lambda i: te.sum(b[i, k], axis=k), name="S")]))
    sch.reverse_compute_at("S", sch.split(sch.get_loops("B")[1], [None, 32])[0])
    assert extents(sch, "S") == [4, 3, 32]
    assert_computes(sch, lambda a: 2 * a.sum(1))


def test_a_consumer_can_move_after_the_reduction_is_decomposed():
    sch = Schedule(matmul(relu=True))
    i, j, _ = sch.get_loops("C")
    sch.decompose_reduction("C", j)
    sch.reverse_compute_at("D", i)
    assert_computes(sch, lambda a, b: np.maximum(a @ b, 0))


def test_a_stage_cannot_pass_a_write_to_its_input():
    sch = Schedule(parse(OVERWRITTEN))
    with pytest.raises(ScheduleError, match="after it is overwritten"):
        sch.compute_at("B", sch.get_loops("C")[0])
    with pytest.raises(ScheduleError, match="A changes between"):
        sch.compute_inline("B")


def test_an_output_is_neither_inlined_nor_computed_in_part():
    a = te.placeholder((8,), name="A")
    b = te.compute((8,), lambda i: a[i] * 2, name="B")
    sch = Schedule(te.create_prim_func([a, b, te.compute((4,), lambda i: b[i], name="C")]))
    for primitive in (lambda: sch.compute_inline("B"), lambda: sch.compute_at("B", sch.get_loops("C")[0])):
        with pytest.raises(ScheduleError, match="writes B, an output"):
            primitive()


def test_reverse_inlining_a_smaller_consumer_guards_the_producer():
    sch = Schedule(two_stages(70, 50))
    sch.reverse_compute_inline("C")
    assert "T.where(i < 50)" in sch.func.script()
    assert_computes(sch, lambda a: a[:50] * 2 + 1)


def test_reverse_inlining_a_consumer_with_a_guard_keeps_what_it_leaves_alone():
    text = two_stages(8).script().replace("C[v_i] =", "T.where(i < 5)\n            C[v_i] =")
    sch = Schedule(parse(text))
    sch.reverse_compute_inline("C")
    assert_computes(sch, lambda a: np.where(np.arange(8) < 5, a * 2 + 1, 0))


def test_a_reshape_is_inlined_either_way():
    a = te.placeholder((6, 4), name="A")
    b = te.compute((6, 4), lambda i, j: a[i, j] * 2, name="B")
    func = te.create_prim_func([a, te.compute((24,), lambda i: b[i // 4, i % 4], name="C")])
    for primitive, block in (("compute_inline", "B"), ("reverse_compute_inline", "C")):
        getattr(sch := Schedule(func), primitive)(block)
        assert_computes(sch, lambda a: a.reshape(24) * 2)


def test_a_reduction_takes_in_a_transpose_but_no_arithmetic():
    a, k = te.placeholder((4, 5, 6), name="A"), te.reduce_axis((0, 6), name="k")
    b = te.compute((4, 5), lambda i, j: te.sum(a[i, j, k], axis=k), name="B")
    c = te.compute((5, 4), lambda j, i: b[i, j], name="C")
    sch = Schedule(te.create_prim_func([a, te.compute((5, 4), lambda j, i: c[j, i] + 1, name="D")]))
    sch.reverse_compute_inline("C")
    assert [buffer.name for buffer in sch.func.root.allocs] == ["C"]
    assert_computes(sch, lambda a: a.sum(2).T + 1)
    with pytest.raises(ScheduleError, match=r'block "B" is a reduction.*fuse_reduction_epilogue'):
        sch.reverse_compute_inline("D")


def test_inlining_stops_before_an_expression_explodes():
    stage = a = te.placeholder((99,), name="A")
    for n in range(30):
        stage = te.compute((98 - n,), (lambda s: lambda i: s[i] + s[i + 1])(stage), name=f"S{n}")
    sch = Schedule(te.create_prim_func([a, stage]))
    with pytest.raises(ScheduleError, match="nodes"):
        for n in range(29):
            sch.compute_inline(f"S{n}")


def test_a_block_is_not_inlined_into_a_copy_that_reads_its_padding():
    A = te.placeholder((5,), name="A")
    sch = Schedule(te.create_prim_func([A, te.compute((5,), lambda i: A[i] * 2, name="B")]))
    sch.transform_layout("B", ("write", 0), lambda i: [i // 4, i % 4])
    copy = sch.cache_read("B_global", 0, "local")
    with pytest.raises(ScheduleError, match="does not write all that is read of B_global"):
        sch.compute_inline("B")
    sch.compute_inline(copy)
    sch.compute_inline("B")
    assert_computes(sch, lambda a: a * 2)


def test_read_at_and_write_at_cache_the_tile_of_one_iteration():
    sch = Schedule(matmul())
    rows, _ = sch.split(sch.get_loops("C")[0], [None, 5])
    assert extents(sch, sch.read_at(rows, "C", 0, "local")) == [3, 5, 14]
    copy = sch.write_at(rows, "C", 0, "local")
    assert extents(sch, copy) == [3, 5, 10]
    assert_computes(sch, np.matmul)
    with pytest.raises(ScheduleError, match="choose one of its loops"):
        sch.read_at(sch.get_loops(copy)[-1], "C", 1, "local")


@pytest.mark.parametrize(
    ("reducer", "epilogue", "formula", "blocks"),
    [
        (te.sum, lambda s, b: b + s, lambda a, b: a.sum(1) + b, 1),
        (te.max, te.max, lambda a, b: np.maximum(a.max(1), b), 1),
        (te.max, lambda s, b: s + b, lambda a, b: a.max(1) + b, 2),
        (te.sum, lambda s, b: te.max(s + b, 0), lambda a, b: np.maximum(a.sum(1) + b, 0), 2),
        (te.sum, lambda s, b: s + s * b, lambda a, b: a.sum(1) * (1 + b), 2),
    ],
)
def test_an_epilogue_becomes_the_init_only_if_it_is_one_more_term(reducer, epilogue, formula, blocks):
    a, b, k = te.placeholder((9, 7), name="A"), te.placeholder((9,), name="B"), te.reduce_axis((0, 7), name="k")
    s = te.compute((9,), lambda i: reducer(a[i, k], axis=k), name="S")
    sch = Schedule(te.create_prim_func([a, b, te.compute((9,), lambda i: epilogue(s[i], b[i]), name="Y")]))
    sch.fuse_reduction_epilogue("S", "Y")
    assert len(sch.func.root.body) == 1 and len(sch.get_child_blocks("root")) == blocks
    assert_computes(sch, formula)
