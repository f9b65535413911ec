"""The spellings of an argmax, and rows on which they differ."""

import numpy as np

from sketchtune import build, evaluate, parse, te


def _choose(keeps, select=te.Select):
    return lambda best, new: tuple(select(keeps(best, new), a, b) for a, b in zip(best, new))


def _with_tie_break(best, new):
    """As in TOPI: a tie keeps the first index, but takes the last value."""
    keeps = te.any(best[1] > new[1], te.all(best[1] == new[1], best[0] < new[0]))
    return te.Select(keeps, best[0], new[0]), te.Select(best[1] > new[1], best[1], new[1])


COMBINERS = {
    "keeps if >=": _choose(lambda best, new: best[1] >= new[1]),
    "keeps if >": _choose(lambda best, new: best[1] > new[1], te.if_then_else),
    "takes if >": lambda best, new: _choose(lambda a, b: a[1] > b[1])(new, best),
    "takes if <=": lambda best, new: _choose(lambda a, b: a[1] <= b[1])(new, best),
    "magnitudes": _choose(lambda best, new: te.abs(best[1]) >= te.abs(new[1])),
    "tie-break": _with_tie_break,
    "last by tie-break": _choose(lambda a, b: te.any(a[1] > b[1], te.all(a[1] == b[1], a[0] > b[0]))),
    "with max": lambda best, new: (te.Select(new[1] > best[1], new[0], best[0]), te.max(best[1], new[1])),
}

BODIES = {
    "if": ("I[i] = 0; V[i] = X[i, 0]", "if X[i, k] > V[i]: V[i] = X[i, k]; I[i] = k"),
    "index alone": ("I[i] = 0; V[i] = 0", "if X[i, k] < X[i, I[i]]: I[i] = k"),
    "masked": ("I[i] = -1; V[i] = -2", "if k % 3 != 1 and X[i, k] >= V[i]: I[i] = k; V[i] = X[i, k]"),
    "value first": ("I[i] = 0; V[i] = -9", "V[i] = T.max(V[i], X[i, k]); I[i] = T.Select(V[i] == X[i, k], k, I[i])"),
}


def by_reducer(combine, shape, dtype="float32", start=None):
    x, k = te.placeholder(shape, dtype, name="X"), te.reduce_axis((0, shape[1]), name="k")
    reducer = te.comm_reducer(combine, lambda i, v: (te.const(-1, i), te.min_value(v) if start is None else start))
    return te.create_prim_func([x, *te.compute(shape[:1], lambda i: reducer((k, x[i, k]), axis=k), name="best")])


def by_script(init, update, shape):
    return parse(f"""
def f(X: T.Buffer({shape}), I: T.Buffer({shape[:1]}, "int32"), V: T.Buffer({shape[:1]})):
    for row, term in T.grid{shape}:
        with T.block("best"):
            i, k = T.axis.remap("SR", [row, term])
            with T.init():
                {init}
            {update}
""")


def by_te(reducer, shape, dtype="float32"):
    x, k = te.placeholder(shape, dtype, name="X"), te.reduce_axis((0, shape[1]), name="k")
    return te.create_prim_func([x, te.compute(shape[:1], lambda i: reducer(x[i, k], axis=k), name="best")])


def _value_then_index(shape):
    x, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[1]), name="k")
    argmin = te.comm_reducer(_choose(lambda a, b: a[0] <= b[0]), lambda v, i: (te.max_value(v), te.const(-1, i)))
    best = te.compute(shape[:1], lambda i: argmin((x[i, k], k), axis=k, where=x[i, k] != 1), name="best")
    return te.create_prim_func([x, *best])


def spellings(shape):
    funcs = {name: by_reducer(combine, shape) for name, combine in COMBINERS.items()}
    funcs |= {name: by_script(*lines, shape) for name, lines in BODIES.items()}
    return funcs | {
        "te.argmax": by_te(te.argmax, shape),
        "te.argmin": by_te(te.argmin, shape),
        "value, then index": _value_then_index(shape),
        "starts at NaN": by_reducer(COMBINERS["keeps if >="], shape, start=float("nan")),
        "starts at 1": by_reducer(_with_tie_break, shape, start=1.0),
    }


def awkward_rows(shape):
    """Each row is drawn from a few of these values, with some others strewn in."""
    rng, least = np.random.default_rng(0), np.finfo("float32").min
    pools = [[-1, 0, 1], [0.0, -0.0], [-np.inf], [least, -np.inf], [np.inf, 2], [np.nan], [-3, -2], [1]]
    rows = np.array([rng.choice(pools[row % len(pools)], shape[1]) for row in range(shape[0])], "float32")
    for row in rows[len(pools) :]:
        row[rng.integers(0, shape[1], 3)] = rng.choice([np.nan, np.inf, -np.inf, 5, -5, 5, -5], 3)
    return rows


def assert_same_bits(kernel, func, x):
    """Which zero a `max` of two gives is left open, so the signs are compared with the unscheduled kernel's."""
    results = (each if isinstance(each, tuple) else (each,) for each in (kernel(x), evaluate(func, x), build(func)(x)))
    for actual, expected, serial in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(serial[actual == 0]))
