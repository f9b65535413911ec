import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError, parse, te
from tests.fuzz.differential import check_round_trips
from tests.programs import assert_computes, assert_multiplies_at_any_size, extents, matmul, sized_matmul, two_stages


def convolution():
    x, w, k = te.placeholder((10,), name="X"), te.placeholder((3,), name="W"), te.reduce_axis((0, 3), name="k")

    def term(i):
        return te.if_then_else(te.all(i + k >= 1, i + k < 11), x[i + k - 1], 0.0) * w[k]

    return te.create_prim_func([x, w, te.compute((10,), lambda i: te.sum(term(i), axis=k), name="Y")])


def shapes(sch):
    return {buffer.name: buffer.shape for buffer in sch.func.root.allocs}


def test_reindex_unfolds_a_window_and_does_not_load_its_padding():
    sch = Schedule(convolution())
    copy = sch.reindex("Y", ("read", 0))
    assert shapes(sch) == {"X_reindex": (10, 3)} and len(sch.get(copy).guard) == 2
    assert_computes(sch, lambda x, w: np.correlate(x, w, "same"))
    check_round_trips(sch)


def test_reindex_gives_plain_loops_and_the_caches_give_the_blocks_own():
    sch = Schedule(matmul())
    sch.split(sch.get_loops("C")[1], [None, 4])
    assert extents(sch, sch.reindex("C", "B")) == [10, 14]
    assert extents(sch, sch.reindex_cache_write("C", 0, "local", lambda i, j, k: (j, i // 4, i % 4))) == [12, 3, 4]
    assert extents(sch, sch.reindex_cache_read("C", 0, "shared", lambda i, j, k: (k, i))) == [12, 14]
    assert shapes(sch) == {"B_reindex": (10, 14), "C_local": (10, 3, 4), "A_shared": (14, 12)}
    assert_computes(sch, np.matmul)
    check_round_trips(sch)


def test_a_copy_stays_inside_the_loops_that_a_producer_and_its_consumer_share():
    sch = Schedule(two_stages())
    sch.compute_at("B", sch.split(sch.get_loops("C")[0], [None, 8])[0])
    assert extents(sch, sch.reindex("C", ("read", 0))) == extents(sch, sch.reindex("B", ("write", 0))) == [9, 8]
    assert_computes(sch, lambda a: a * 2 + 1)


def test_reindexed_operands_are_right_at_any_size():
    sch = Schedule(sized_matmul())
    sch.reindex("C", ("read", 1))
    sch.reindex_cache_read("C", 0, "local", lambda i, j, k: (k // 4, i, k % 4))
    sch.reindex("C", ("write", 0))
    assert_multiplies_at_any_size(sch)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda sch: sch.reindex_cache_read("C", 0, "local", lambda i, j, k: (i + k,)), "place of its own"),
        (lambda sch: sch.reindex_cache_read("C", 0, "local", lambda i, k: (i, k)), "must take 3 indices"),
        (lambda sch: sch.reindex_cache_write("C", 0, "local", lambda i, j, k: (i, j, k)), "only its spatial axes"),
        (lambda sch: sch.reindex(sch.decompose_reduction("C", sch.get_loops("C")[0]), "C"), "before decomposing"),
    ],
)
def test_a_copy_that_would_lose_values_is_refused(step, message):
    with pytest.raises(ScheduleError, match=message):
        step(Schedule(matmul()))


def test_a_buffer_that_is_read_at_two_places_is_not_reindexed():
    a = te.placeholder((9,), name="A")
    sch = Schedule(te.create_prim_func([a, te.compute((8,), lambda i: a[i] + a[i + 1], name="B")]))
    with pytest.raises(ScheduleError, match="use cache_read"):
        sch.reindex("B", "A")


def test_a_checked_index_is_not_taken_out_of_its_condition():
    script = """
@T.prim_func
def main(X: T.Buffer((4,), "float32"), N: T.Buffer((), "int32"), Y: T.Buffer((8,), "float32")):
    for a in range(8):
        with T.block("Y"):
            i = T.axis.spatial(8, a)
            Y[i] = T.if_then_else(i < N[()], X[T.in_range(i, 4)], 0.0)
"""
    with pytest.raises(ScheduleError, match="needs a check"):
        Schedule(parse(script)).reindex("Y", "X")
