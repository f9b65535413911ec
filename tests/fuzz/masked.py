"""Random programs with a mask on positions, under the default rules, for lengths inside and outside their capacity.

usage: python -m tests.fuzz.masked FIRST_SEED COUNT [TARGET]
"""

import sys
from collections import Counter
from random import Random

import numpy as np

import sketchtune
from sketchtune import te
from tests.builder.building import fenced
from tests.fuzz.differential import check_round_trips

TARGET = "cpu:cores=2"
MINUS_INF = -te.infinity("float32")

# Which places `t` row `i` sees, given a length.
MASKS = {
    "length": lambda i, t, n: t < n,
    "last": lambda i, t, n: n >= t,
    "start": lambda i, t, n: ~(t < n),
    "window": lambda i, t, n: (n - 20 <= t) & (t < n),
    "distance": lambda i, t, n: (t <= n) & (n - t < 9),
    "offset": lambda i, t, n: t <= i + n,
    "band": lambda i, t, n: (t <= i + n) & (t > i + n - 33),
    "causal": lambda i, t, n: (t <= i) & (t < n),
    "rows": lambda i, t, n: i < n,
    "square": lambda i, t, n: (i < n) & (t < n),
    "pairs": lambda i, t, n: 2 * t < n,
    "sink": lambda i, t, n: (t < 2) | (t >= n),
    "lower": lambda i, t, n: t < i,
    "upper": lambda i, t, n: t >= i,
}


def attention(x, w, masked, r, rng):
    (m, capacity), d = x.shape, w.shape[1]
    c = te.reduce_axis((0, d))
    scores = rng.choice([x, te.compute(x.shape, lambda i, t: te.sum(x[i, c % capacity] * w[t, c] * 0.25, c), "S")])
    spellings = [
        lambda i, t: masked(i, t, scores[i, t], MINUS_INF),
        lambda i, t: scores[i, t] + masked(i, t, 0.0, MINUS_INF),
    ]
    z = te.compute(x.shape, rng.choice(spellings), "Z")
    top = te.compute((m,), lambda i: te.max(z[i, r], r), "M")
    powers = te.compute(x.shape, lambda i, t: te.exp(z[i, t] - top[i]), "E")
    total = te.compute((m,), lambda i: te.sum(powers[i, r], r), "D")
    shares = te.compute(x.shape, lambda i, t: powers[i, t] / total[i], "shares")
    mixed = te.compute((m, d), lambda i, j: te.sum(powers[i, r] * w[r, j], r), "P")
    return rng.choice(
        [
            total,
            shares,
            mixed,
            te.compute((m, d), lambda i, j: mixed[i, j] / total[i], "O"),
            te.compute((m, d), lambda i, j: te.sum(shares[i, r] * w[r, j], r), "O"),
        ]
    )


def row_sum(x, w, masked, r, rng):
    count = te.compute(x.shape[:1], lambda i: te.sum(masked(i, r, 1.0, 0.0), r), "count")
    formulas = [
        lambda i: te.sum(masked(i, r, x[i, r], 0.0), r),
        lambda i: te.max(masked(i, r, x[i, r], MINUS_INF), r),
        lambda i: te.sum(masked(i, r, x[i, r], 0.0) / count[i], r),
        lambda i: te.sum(masked(i, r, x[i, r], 0.0) * (1 / count[i]), r),
        lambda i: te.sum(masked(i, r, x[i, r].astype("int32"), 0), r),
    ]
    return te.compute(x.shape[:1], rng.choice(formulas), "Y")


def product(x, w, masked, r, rng):
    kept = te.compute(x.shape, lambda i, t: masked(i, t, x[i, t], 0.0), "kept")
    shape = x.shape[0], w.shape[1]
    whole = te.compute(shape, lambda i, j: te.sum(x[i, r] * w[r, j], r), "P")
    formulas = [
        lambda i, j: te.sum(kept[i, r] * w[r, j], r),
        lambda i, j: te.sum(masked(i, r, x[i, r], 0.0) * w[r, j], r),
        lambda i, j: te.sum(masked(i, r, x[i, r] * w[r, j], 0.0), r),
        lambda i, j: te.sum(masked(i, j, x[i, r] * w[r, j], 0.0), r),
        lambda i, j: te.sum(masked(j % shape[0], r, x[i, r] * w[r, j], 0.0), r),
        lambda i, j: masked(i, j, whole[i, j], 0.0),
    ]
    return te.compute(shape, rng.choice(formulas), "Y")


def program(rng):
    """The length is a scalar, or is loaded for each row or each pair of rows."""
    m, capacity, d = rng.choice([1, 2, 6, 14, 50]), rng.choice([7, 40, 64, 131, 700]), rng.choice([1, 5, 16, 70])
    x, w = te.placeholder((m, capacity), name="X"), te.placeholder((capacity, d), name="W")
    dtype, group = rng.choice(["int32", "int32", "int64", "uint8"]), rng.choice([0, 0, 1, 2])
    n = te.placeholder((-(-m // group),), dtype, "L") if group else te.var("n", dtype)
    sees = rng.choice(list(MASKS.values()))

    def masked(i, t, value, fill):
        return te.if_then_else(sees(i, t, n[i // group] if group else n), value, fill)

    result = rng.choice([attention, attention, row_sum, product])(x, w, masked, te.reduce_axis((0, capacity)), rng)
    return te.create_prim_func([x, w, n, result])


def arguments(func, rng):
    """Yield whole numbers with each of several lengths."""
    x, w, n = func.params[:3]
    arrays = [fenced(rng.integers(-3, 4, param.shape).astype(param.dtype)) for param in (x, w)]
    capacity, limits = x.shape[1], np.iinfo(n.dtype)
    edges = np.array([limits.min, -1, 0, 1, capacity - 1, capacity, capacity + 40, limits.max])
    for choices in (edges, edges, edges[1:4], np.arange(capacity), np.arange(capacity)):
        lengths = np.asarray(rng.choice(choices, n.shape)).astype(n.dtype)
        yield *arrays, fenced(lengths) if n.shape else lengths.item()


def check_case(seed, tally, target=TARGET):
    rng = Random(seed)
    func = program(rng)
    sch = rng.choice(sketchtune.design_space(func, target)).sample(seed)
    tally["skip_zero_terms" in str(sch.trace)] += 1
    try:
        kernel = sketchtune.build(sch, target)
        run = kernel.emulate if sketchtune.Target.of(target).kind == "cuda" else kernel
        for inputs in arguments(func, np.random.default_rng(seed)):
            expected = sketchtune.evaluate(func, *inputs)
            np.testing.assert_allclose(run(*inputs), expected, rtol=1e-4, atol=1e-4, err_msg=f"lengths {inputs[2]}")
        check_round_trips(sch)
    except Exception as error:
        error.add_note(f"seed {seed}\n{func.script()}\n{sch.trace}\n\n{sch.func.script()}")
        raise


def main(first, count, target=TARGET):
    tally, failed = Counter(), 0
    for seed in range(first, first + count):
        try:
            check_case(seed, tally, target)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}"[:200] if count > 1 else f"{error!r}\n{error.__notes__[0]}", flush=True)
    print(f"{count} cases, {failed} failed; {tally[True]} skipped terms")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
