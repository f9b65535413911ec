import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError, build, parse, te
from tests.fuzz.differential import check_round_trips
from tests.selections import COMBINERS, assert_same_bits, awkward_rows, by_reducer, by_script, spellings

SHAPE = (48, 23)
SPELLINGS = spellings(SHAPE)


@pytest.mark.parametrize("chunk", [None, 5])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_keeps_its_rules_for_ties_nans_and_the_init(name, chunk):
    sch = Schedule(SPELLINGS[name])
    sch.decompose_argmax("best", chunk)
    assert_same_bits(build(sch), sch.original, awkward_rows(SHAPE))
    check_round_trips(sch)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float64"])
def test_keys_of_other_types(dtype):
    sch = Schedule(by_reducer(COMBINERS["tie-break"], SHAPE, dtype))
    sch.decompose_argmax("best", 8)
    x = (np.random.default_rng(0).random(SHAPE) * np.arange(SHAPE[0])[:, None] / 8).astype(int).astype(dtype)
    assert_same_bits(build(sch), sch.original, x)


def test_a_guard_may_be_the_comparison_and_the_axes_may_claim_to_be_spatial():
    sch = Schedule(
        parse("""
def f(X: T.Buffer((6, 7)), Y: T.Buffer((1,), "int32"), Z: T.Buffer((1,), "int32"), V: T.Buffer((1,))):
    V[0] = 0.5; Y[0] = -1; Z[0] = -1
    for y, z in T.grid(6, 7):
        with T.block("best"):
            a, b = T.axis.remap("SS", [y, z])
            T.where(X[y, z] > V[0])
            V[0] = X[a, b]; Y[0] = a; Z[0] = b
""")
    )
    sch.decompose_argmax("best", 10)
    kernel = build(sch)
    for x in awkward_rows((24, 42)):
        assert_same_bits(kernel, sch.original, x.reshape(6, 7))


@pytest.mark.parametrize(
    "update",
    [
        "if X[i, k] > V[i]: V[i] = X[i, k]; I[i] += 1",
        "if X[i, k] > V[i]: V[i] = X[i, k] + 1; I[i] = k",
        "I[i] = T.Select(X[i, k] == V[i], -k, T.Select(X[i, k] > V[i], k, I[i])); V[i] = T.max(V[i], X[i, k])",
        "if X[i, k] > V[i] or k > I[i] + 3: V[i] = X[i, k]; I[i] = k",
        "if X[i, k] > V[i] or X[i, k] == V[i] and I[i] < k % 4: V[i] = X[i, k]; I[i] = k % 4",
    ],
)
def test_an_update_that_depends_on_more_than_the_best_terms_is_refused(update):
    with pytest.raises(ScheduleError, match="is no argmax or argmin"):
        Schedule(by_script("I[i] = 0; V[i] = 0", update, SHAPE)).decompose_argmax("best")


def test_a_chunk_must_fit_the_row():
    x, k = te.placeholder((9,), name="X"), te.reduce_axis((0, 9))
    sch = Schedule(te.create_prim_func([x, te.compute((), lambda: te.argmax(x[k], k), name="best")]))
    with pytest.raises(ScheduleError, match="has 9 terms"):
        sch.decompose_argmax("best", 10)
