"""Random programs for `reassociate`, `online_reduce`, `winograd` and `rolling_buffer`, among other random primitives.

usage: python -m tests.fuzz.algorithms FIRST_SEED COUNT
"""

import sys
from collections import Counter
from contextlib import suppress
from functools import partial, reduce
from operator import mul
from random import Random

import numpy as np

import sketchtune
from sketchtune import Schedule, ScheduleError, te
from sketchtune.schedule.primitives.contractions import contraction
from sketchtune.schedule.primitives.formulas import formulas
from tests.builder.building import fenced
from tests.fuzz.differential import check_round_trips
from tests.fuzz.schedules import schedule_at_random

MINUS_INF = -te.infinity("float32")


def chain_of_products(rng):
    """One sum of several operands, or two in a row. Some operands are shifted, reversed or scaled by an index."""
    dtype, extents = rng.choice(["float32", "float32", "float64", "int32"]), [rng.randint(1, 6) for _ in range(5)]
    inputs, factors = [], []

    def operand():
        axes, shift = rng.sample(range(5), rng.randint(1, 3)), rng.choice([0, 0, 1])
        inputs.append(tensor := te.placeholder([extents[axis] + shift for axis in axes], dtype, f"A{len(inputs)}"))
        step = rng.choice([lambda i, n: i + shift, lambda i, n: n - 1 - i])
        return axes, lambda at: tensor[tuple(step(at[axis], extents[axis]) for axis in axes)]

    for name in ("P", "Y")[rng.randrange(2) :]:
        factors += [operand() for _ in range(rng.randint(2, 3) - len(factors))]
        used = sorted({axis for axes, _ in factors for axis in axes})
        kept = rng.sample(used, rng.randint(1, len(used)))
        summed = {axis: te.reduce_axis((0, extents[axis])) for axis in used if axis not in kept}
        start = rng.choice([None, None, 2])

        def formula(*i, factors=factors, kept=kept, summed=summed, start=start):
            term = reduce(mul, (read(dict(zip(kept, i)) | summed) for _, read in factors))
            return te.sum(term, list(summed.values()), init=start) if summed else term

        result = te.compute([extents[axis] for axis in kept], formula, name)
        factors = [(kept, lambda at, result=result, kept=kept: result[tuple(at[axis] for axis in kept)])]
    return te.create_prim_func([*inputs, with_epilogue(result, rng)])


def reassociate(sch, rng):
    result = next((each for each in formulas(sch.func.root).values() if each.buffer.name == "Y"), None)
    found, order = result and contraction(sch.func.root, result), []
    count = len(found.operands) if found else 2
    while count > 1 or not order:
        order.append(rng.sample(range(count), rng.randint(min(count, 2), min(count, 3))))
        count -= len(order[-1]) - 1
    sch.reassociate("Y", order)


def softmax(rng):
    """With a mask or none, on given scores or a product, and with up to three sums that use its weights."""
    m, n, d = rng.randint(1, 4), rng.randint(3, 23), rng.randint(1, 5)
    x, v, length = te.placeholder((m, n), name="X"), te.placeholder((n, d), name="V"), te.var("n", "int32")
    r, c, rate = te.reduce_axis((0, n)), te.reduce_axis((0, d)), rng.choice([1, 1, 0.5])
    scores = rng.choice([x, te.compute((m, n), lambda i, j: te.sum(x[i, j] * v[j, c] * 0.25, c), "S")])
    sees = rng.choice([None, lambda i, j: j <= 3 * i, lambda i, j: j > i, lambda i, j: j < length + 2 * i])
    z = te.compute((m, n), lambda i, j: te.if_then_else(sees(i, j), scores[i, j], MINUS_INF), "Z") if sees else scores
    top = te.compute((m,), lambda i: te.max(z[i, r], r), "Y")
    powers = te.compute((m, n), lambda i, j: te.exp((z[i, j] - top[i]) * rate), "E")
    total = te.compute((m,), lambda i: te.sum(powers[i, r], r), "D")
    outputs = [
        te.compute((m, n), lambda i, j: powers[i, j] / total[i], "shares"),
        te.compute((m, d), lambda i, j: te.sum(powers[i, r] / total[i] * v[r, j], r), "mixed"),
        te.compute((m,), lambda i: te.sum(powers[i, r] * x[i, r], r, where=r >= 2 * i), "later"),
        te.compute((m,), lambda i: te.log(total[i]) + top[i], "logarithm"),
    ]
    return te.create_prim_func([x, v, length, *rng.sample(outputs, rng.randint(1, 3))])


def convolution(rng):
    """In any layout, with or without padding, groups and mirrored taps."""
    sizes = {"n": rng.randint(1, 2), "g": rng.choice([1, 1, 2]), "y": rng.randint(2, 7), "x": rng.randint(2, 7)}
    sizes |= {"c": rng.choice([1, 2, 3, 17]), "o": rng.choice([1, 2, 5, 17]), "i": 3, "j": 3}
    image, weight, output = (rng.sample(axes, len(axes)) for axes in ("ngyxc", "goijc", "ngyxo"))
    pad, is_mirrored = rng.randint(0, 1), rng.random() < 0.3
    x = source = te.placeholder([sizes[a] + (2 - 2 * pad) * (a in "yx") for a in image], name="X")
    w = te.placeholder([sizes[a] for a in weight], name="W")
    terms = {a: te.reduce_axis((0, sizes[a]), a) for a in rng.sample("ijc", 3)}

    def padded(*i):
        inside = [test for a, at in zip(image, i) if a in "yx" for test in (at >= 1, at <= sizes[a])]
        return te.if_then_else(te.all(*inside), x[tuple(at - (a in "yx") for a, at in zip(image, i))], 0.0)

    def formula(*i):
        at = dict(zip(output, i)) | terms
        at |= {place: at[place] + (2 - at[tap] if is_mirrored else at[tap]) for place, tap in ("yi", "xj")}
        return te.sum(source[tuple(at[a] for a in image)] * w[tuple(at[a] for a in weight)], list(terms.values()))

    if pad:
        source = te.compute([sizes[a] + 2 * (a in "yx") for a in image], padded, "padded")
    return te.create_prim_func([x, w, with_epilogue(te.compute([sizes[a] for a in output], formula, "Y"), rng)])


def stencils(rng):
    """Two to four stages, each of which reads a few rows of the last: as terms of a sum, or one by one."""
    count, shape = rng.randint(2, 4), [rng.randint(1, 9), rng.randint(1, 9)]
    windows = [(rng.randint(2, 4), rng.randint(1, 2), rng.choice([1, 1, 2])) for _ in range(count)]
    shapes = [shape]
    for height, width, stride in reversed(windows):
        shapes.insert(0, [(shapes[0][0] - 1) * stride + height, shapes[0][1] + width - 1])
    x = last = te.placeholder(shapes[0], name="X")
    for number, ((height, width, stride), shape) in enumerate(zip(windows, shapes[1:])):

        def formula(i, j, last=last, height=height, width=width, stride=stride):
            if rng.random() < 0.4:
                row = te.reduce_axis((0, height))
                return rng.choice([te.sum, te.max])(last[i * stride + row, j], row)
            return last[i * stride, j] - 2 * last[i * stride + height - 1, j + width - 1]

        last = te.compute(shape, formula, "Y" if number == count - 1 else f"B{number}")
    return te.create_prim_func([x, last])


def rolling_buffer(sch, rng):
    rows = sch.get_loops(block := sch.get_block("Y"))[0]
    if rng.random() < 0.6:
        rows = rng.choice(sch.split(rows, [None, rng.randint(1, 4)]))
    if rng.random() < 0.4:  # The window then slides along a loop further out.
        rows = rng.choice(sch.split(sch.get_loops(block)[-1], [None, rng.randint(1, 4)]))
    stages = []
    while producers := sch.get_producers(block):
        stages.append(block := producers[0])
        sch.compute_at(block, rows, rng.random() < 0.5)
    sch.rolling_buffer(stages[0] if stages else block, 0)
    for block in stages[1:]:
        with suppress(ScheduleError):
            sch.rolling_buffer(block, 0)


def with_epilogue(tensor, rng):
    return rng.choice([tensor, te.compute(tensor.shape, lambda *i: tensor[i] + 1, "after")])


# By primitive: what makes its programs, what applies it, and the error that whole numbers up to 4 may show.
KINDS = {
    "reassociate": (chain_of_products, reassociate, 0),
    "online_reduce": (softmax, lambda sch, rng: sch.online_reduce("Y", rng.randint(2, 9)), 1e-4),
    "winograd": (convolution, lambda sch, rng: sch.winograd("Y", [rng.choice([2, 4]) for _ in "yx"]), 0.02),
    "rolling_buffer": (stencils, rolling_buffer, 0),
}


def arguments(func, seed):
    """Small whole numbers. In some cases a few are not finite, which sends the guarded algorithms their other way."""
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-4, 5, param.shape).astype(param.dtype) for param in func.params if param.role != "output"]
    if arrays[0].dtype.kind == "f" and rng.random() < 0.3:
        arrays[0].flat[rng.integers(arrays[0].size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
    return [fenced(array) if array.shape else array.item() for array in arrays]


def check_case(seed, tally):
    rng, name = Random(seed), list(KINDS)[seed % len(KINDS)]
    make, apply, tolerance = KINDS[name]
    sch = Schedule(func := make(rng))
    try:
        schedule_at_random(sch, rng, rng.choice([0, 0, 1, 2]), Counter())
        with suppress(ScheduleError):
            apply(sch, rng)
            tally[name] += 1
        schedule_at_random(sch, rng, rng.randint(0, 10), Counter())
        inputs = arguments(func, seed)
        results = [run(*inputs) for run in (sketchtune.build(sch), partial(sketchtune.evaluate, func))]
        for actual, expected in zip(*(each if isinstance(each, tuple) else (each,) for each in results)):
            if "skip_zero_terms" in str(sch.trace):  # It drops the NaN of 0 * inf.
                actual = np.where(np.isnan(expected), expected, actual)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
        check_round_trips(sch)
    except Exception as error:
        error.add_note(f"seed {seed}\n{func.script()}\n{sch.trace}\n\n{sch.func.script()}")
        raise


def main(first, count):
    tally, failed = Counter(), 0
    for seed in range(first, first + count):
        try:
            check_case(seed, tally)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}"[:200] if count > 1 else f"{error!r}\n{error.__notes__[0]}", flush=True)
    print(f"{count} cases, {failed} failed; accepted: {dict(tally)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
