import numpy as np
import pytest

from sketchtune import Target, build, design_space, te
from sketchtune.analysis import launch
from sketchtune.ir.stmt import For, walk
from tests.selections import assert_same_bits, awkward_rows, by_te, spellings

CPU = Target("cpu", cores=2)
GPU = Target("cuda", arch="sm_90")
SHAPE = (24, 301)
SPELLINGS = spellings(SHAPE)


def kinds(nest):
    return {stmt.kind for stmt in walk((nest,)) if isinstance(stmt, For)}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gets_vectors_along_its_rows(name):
    sketch = design_space(SPELLINGS[name], CPU)[0]
    sch = sketch.sample(0)
    assert "decompose_argmaxes" in sketch.rules and "vectorized" in kinds(sch.func.root.body[0])
    assert_same_bits(build(sch, CPU), sketch.func, awkward_rows(SHAPE))


def test_threads_share_a_single_long_row():
    x = np.zeros((1, 1_200_007), "float32")
    sch = design_space(by_te(te.argmax, x.shape), CPU)[0].sample(0)
    assert kinds(sch.func.root.body[0]) >= {"parallel", "vectorized"}
    kernel = build(sch, CPU)
    for position, value in ((0, 0), (1_200_006, 1), (1_199_200, 1), (1024, 1), (1023, 1), (70_000, np.nan)):
        x[0, position] = value
        assert kernel(x) == position


def test_a_producer_is_computed_as_a_long_row_is_read():
    x, k = te.placeholder((2, 5000), name="X"), te.reduce_axis((0, 5000))
    scores = te.compute(x.shape, lambda i, j: te.exp(x[i, j]) / 3, name="scores")
    sketch = design_space(te.create_prim_func([x, te.compute((2,), lambda i: te.argmin(scores[i, k], k))]), CPU)[0]
    sch, a = sketch.sample(0), np.random.default_rng(0).standard_normal((2, 5000), "float32")
    assert "scores" not in sch.func.script() and np.array_equal(build(sch, CPU)(a), a.argmin(1))


@pytest.mark.parametrize("shape", [(12, 301), (1, 4500)])
def test_a_gpus_threads_share_the_terms(shape):
    func, x = spellings(shape)["keeps if >="], awkward_rows((12, shape[1]))
    sch = design_space(func, GPU)[0].sample(0)
    assert launch.launch(sch.func.root.body[0]).threads > shape[0]
    kernel = build(sch, GPU).emulate
    for rows in x.reshape(-1, *shape)[-3:]:
        assert_same_bits(kernel, func, rows)
