import numpy as np
import pytest

import sketchtune
from sketchtune import Error, te

X = te.placeholder((40, 33), name="X")
STATE = te.placeholder(X.shape, name="state")
FIRST = te.compute((1, 33), lambda _, i: X[0, i], "first")
DATA = np.random.default_rng(0).integers(-3, 4, X.shape).astype("float32")


def compiled(tensors):
    func = te.create_prim_func(tensors)
    assert sketchtune.parse(func.script()) == func
    return sketchtune.build(sketchtune.design_space(func)[0].sample(0))


def test_a_cumulative_sum():
    sums = te.scan(FIRST, te.compute(X.shape, lambda t, i: STATE[t - 1, i] + X[t, i]), STATE, inputs=[X])
    assert (compiled([X, sums])(DATA) == DATA.cumsum(0)).all()


def test_a_cell_of_several_stages_with_a_reduction():
    w, k = te.placeholder((33, 33), name="W"), te.reduce_axis((0, 33))
    mixed = te.compute(X.shape, lambda t, i: te.sum(STATE[t - 1, k] * w[k, i], k), "mixed")
    hidden = te.scan(FIRST, te.compute(X.shape, lambda t, i: te.tanh(mixed[t, i] + X[t, i])), STATE)
    weights, steps = DATA[:33] / 64, [DATA[0]]
    for row in DATA[1:]:
        steps.append(np.tanh(steps[-1] @ weights + row))
    np.testing.assert_allclose(compiled([X, w, hidden])(DATA, weights), steps, atol=1e-5)


def test_two_states_and_two_first_steps():
    count = te.placeholder((40,), "int64", "count")
    starts = [te.compute((2, 33), lambda t, i: X[t, i]), te.compute((2,), lambda t: t.astype("int64"))]
    updates = [
        te.compute(X.shape, lambda t, i: te.max(STATE[t - 2, i], X[t, i])),
        te.compute((40,), lambda t: count[t - 1] + count[t - 2]),
    ]
    peaks, fibonacci = compiled([X, *te.scan(starts, updates, [STATE, count])])(DATA)
    assert (peaks[1::2] == np.maximum.accumulate(DATA[1::2])).all() and fibonacci[39] == 63245986


def test_the_number_of_steps_may_be_symbolic():
    x, state = (te.placeholder((n,), name=name) for n in [te.var("n")] for name in ("x", "state"))
    sums = te.scan(te.compute((1,), lambda _: x[0]), te.compute(x.shape, lambda t: state[t - 1] + x[t]), state)
    assert (sketchtune.build(te.create_prim_func([x, sums]).specialize(n=33))(DATA[0]) == DATA[0].cumsum()).all()


@pytest.mark.parametrize(
    ("init", "update", "message"),
    [
        (FIRST, te.compute(X.shape, lambda t, i: STATE[t, i]), "read step t - 1 or earlier"),
        (FIRST, te.compute((39, 33), lambda t, i: STATE[t, i], "short"), r"short is .* must be float32 \(40, 33\)"),
        (0.0, X, "a scan's init is a tensor"),
    ],
)
def test_mistakes_are_named(init, update, message):
    with pytest.raises(Error, match=message):
        te.scan(init, update, STATE)
