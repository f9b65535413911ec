import numpy as np
import pytest

from sketchtune import Schedule, te
from tests.fuzz.differential import check_round_trips
from tests.programs import assert_computes, extents, matmul


@pytest.mark.parametrize(("threshold", "tables"), [(0, [[8, 6], [8], [6]]), (2, [[8], [6]]), (3, [])])
def test_indices_that_occur_often_enough_get_tables(threshold, tables):
    a = te.placeholder((5, 5), name="A")
    b = te.compute((8, 6), lambda i, j: a[i // 4 + j // 4, j // 2] + a[i // 4, j // 2], name="B")
    sch, (i, j) = Schedule(te.create_prim_func([a, b])), np.ogrid[:8, :6]
    assert [extents(sch, table) for table in sch.cache_index("B", "global", threshold)] == tables
    assert_computes(sch, lambda a: a[i // 4 + j // 4, j // 2] + a[i // 4, j // 2])
    check_round_trips(sch)


def test_a_condition_gets_a_table_and_still_keeps_its_load_in_bounds():
    a = te.placeholder((6,), name="A")
    b = te.compute((9,), lambda i: te.if_then_else(te.all(i >= 2, i < 8), a[i - 2], 0.0), name="B")
    sch = Schedule(te.create_prim_func([a, b]))
    sch.cache_index("B", "local")
    assert [buffer.dtype for buffer in sch.func.root.allocs] == ["bool", "int32"]
    assert_computes(sch, lambda a: np.pad(a, (2, 1)))


def test_the_place_that_a_block_writes_stays_known():
    sch = Schedule(matmul())
    sch.transform_block_layout("C", lambda i, j, k: (i * 10 + j, k))
    assert len(sch.cache_index("C", "global")) == 2
    sch.parallel(sch.get_loops("C")[0])
    assert_computes(sch, np.matmul)
