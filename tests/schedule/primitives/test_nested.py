import pytest

import sketchtune
from sketchtune import Schedule, ScheduleError
from tests.fuzz.differential import check_round_trips
from tests.programs import assert_computes, inputs_of

ROWS = """
@T.prim_func
def main(X: T.Buffer((4, 32), "float32"), Y: T.Buffer((4,), "float32")):
    for a in range(4):
        with T.block("row"):
            i = T.axis.spatial(4, a)
            for b in range(32):
                with T.block("sum"):
                    k = T.axis.reduce(32, b)
                    with T.init():
                        Y[i] = 0.0
                    Y[i] += X[i, k]
"""


@pytest.mark.parametrize(
    "step",
    [
        lambda sch, outer, inner: sch.rfactor(inner, 0),
        lambda sch, outer, inner: sch.reorder(inner, outer),
        lambda sch, outer, inner: sch.decompose_reduction("sum", outer),
        lambda sch, outer, inner: sch.cache_write("sum", 0, "local"),
    ],
)
def test_a_block_that_uses_an_outer_axis_is_scheduled_as_a_stage(step):
    sch = Schedule(sketchtune.parse(ROWS))
    step(sch, *sch.split(sch.get_loops("sum")[0], [None, 8]))
    assert_computes(sch, lambda x: x.sum(1))
    check_round_trips(sch)


def test_threads_share_a_reduction_inside_another_block():
    sch = Schedule(sketchtune.parse(ROWS))
    sch.bind(sch.get_loops("row")[0], "blockIdx.x")
    sch.bind(sch.get_loops("sum")[0], "threadIdx.x")
    (x,) = inputs_of(sch.original)
    assert (sketchtune.build(sch, "cuda:arch=sm_80").emulate(x) == x.sum(1)).all()


def test_a_refusal_leaves_the_inner_block_as_it_was():
    sch = Schedule(func := sketchtune.parse(ROWS))
    with pytest.raises(ScheduleError, match="cannot run at once"):
        sch.parallel(sch.get_loops("sum")[0])
    assert sch.func == func
