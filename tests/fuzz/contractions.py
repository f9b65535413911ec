"""Random sums of products with windows, groups, padding and epilogues, packed at random and by the default rules.

usage: python -m tests.fuzz.contractions FIRST_SEED COUNT
"""

import sys
from collections import Counter
from contextlib import suppress
from math import prod
from random import Random
from unittest import mock

import numpy as np

import sketchtune
from sketchtune import Schedule, ScheduleError, Target, te
from sketchtune.space.cpu import intrinsic_tiles
from tests.builder.building import fenced
from tests.dot_products import portable_kernel
from tests.fuzz.differential import check_round_trips
from tests.fuzz.schedules import packing, schedule_at_random

SIZES = (1, 2, 3, 4, 5, 8, 9, 16, 17, 33)
MAX_POINTS = 30_000
NARROW = ("int8", "int8", "uint8", "uint8", "int16")
VNNI = [Target(arch="x86-64-v3", extensions="avxvnni"), Target(arch="x86-64-v4", extensions="avx512vnni")]


def contraction(rng, types=NARROW, wide="int32"):
    """Its axes are named for their class: batch, rows (m), columns (n) and depth (k)."""
    counts = {"b": rng.choice([0, 0, 1]), "m": rng.choice([0, 1, 1, 2]), "n": rng.randint(1, 2), "k": rng.randint(1, 3)}
    names = [f"{letter}{number}" for letter, count in counts.items() for number in range(count)]
    while prod((extents := {name: rng.choice(SIZES) for name in names}).values()) > MAX_POINTS:
        pass
    inputs, reduced = [], {name: te.reduce_axis((0, extents[name]), name) for name in names if name[0] == "k"}

    def operand(letters, name):
        dims = [[axis] for axis in names if axis[0] in letters]
        rng.shuffle(dims)
        if len(dims) > 1 and rng.random() < 0.4:  # a window
            dims[0] += dims.pop()
        step = rng.randint(1, 2)
        group = rng.choice([0, 0, 0, 4]) * (name == "A")  # of the columns, which then read their own part of A
        shape = [1 + sum((extents[axis] - 1) * step**place for place, axis in enumerate(dim)) for dim in dims]
        shape = [-(-extents["n0"] // group), *shape] if group else shape
        inputs.append(tensor := te.placeholder(shape, rng.choice(types), name))
        if rng.random() < 0.3:
            last = rng.randrange(len(shape))

            def padded(*i, source=tensor):
                return te.if_then_else(i[last] >= 1, source[(*i[:last], i[last] - 1, *i[last + 1 :])], 0)

            tensor = te.compute(shape, padded, f"{name}_padded")
        zero_point = rng.choice([0, 0, 0, 0, 0, 3])

        def load(at):
            indices = [sum(at[axis] * step**place for place, axis in enumerate(dim)) for dim in dims]
            value = tensor[[at["n0"] // group, *indices] if group else indices].astype(wide)
            return value - zero_point if zero_point else value

        return load

    factors, spatial = [operand("bmk", "A"), operand("bnk", "B")], [name for name in names if name[0] != "k"]
    for order in (factors, spatial):
        rng.shuffle(order)

    def total(*i):
        at = dict(zip(spatial, i)) | reduced
        return te.sum(factors[0](at) * factors[1](at), list(reduced.values()))

    result = sums = te.compute([extents[name] for name in spatial], total, "C")
    if rng.random() < 0.5:
        inputs.append(bias := te.placeholder(sums.shape[-1:], wide, "bias"))
        result = te.compute(sums.shape, lambda *i: te.max(sums[i] + bias[i[-1]], 0), "out")
    func = te.create_prim_func([*inputs, result])
    return func.with_attr("layout_free_buffers", [rng.randrange(2)]) if rng.random() < 0.3 else func


def check(sch, seed, build=sketchtune.build):
    """Integers take their extreme values, and floats small whole ones, whose sums are exact."""
    rng, func = np.random.default_rng(seed), sch.original
    ends = [np.iinfo(param.dtype) if "int" in param.dtype else None for param in func.params[:-1]]
    values = [[end.min, end.max, 0, 1] if end else [-3, 1, 2] for end in ends]
    inputs = [rng.choice(own, param.shape).astype(param.dtype) for own, param in zip(values, func.params)]
    inputs = [fenced(array, ("start", "end")[seed % 2]) for array in inputs]
    try:
        np.testing.assert_array_equal(build(sch)(*inputs), sketchtune.evaluate(func, *inputs), strict=True)
        check_round_trips(sch)
    except Exception as error:
        error.add_note(f"seed {seed}\n{func.script()}\n{sch.trace}\n\n{sch.func.script()}")
        raise


def check_primitives(seed, tally):
    rng = Random(seed)
    sch = Schedule(contraction(rng))
    if rng.random() < 0.4:
        with suppress(ScheduleError):
            sch.shift_factor("C", rng.randrange(2))
            tally["shift_factor"] += 1
    with suppress(ScheduleError):
        sch.split_axis("C", rng.randrange(3), rng.choice([2, 3, 4]))
        tally["split_axis"] += 1
    sch.pack_operands("C", *packing(sch.get("C").definition, rng))
    schedule_at_random(sch, rng, rng.randint(0, 8), tally)
    check(sch, seed)


def check_rule(seed, tally, types=NARROW, wide="int32"):
    rng = Random(seed)
    func, target = contraction(rng, types, wide), rng.choice([Target(cores=rng.randint(1, 3))] * 2 + VNNI)
    with mock.patch.multiple(intrinsic_tiles, MIN_REUSE=0, MIN_USEFUL=0):  # for small products too
        sketches = sketchtune.design_space(func, target)
    if sketches := [sketch for sketch in sketches if "intrinsic0" in sketch.planners]:
        sch = rng.choice(sketches).sample(seed)
        tally.update(step.args["tensor_intrin"] for step in sch.trace.instructions if step.name == "tensorize")
        check(sch, seed, lambda sch: portable_kernel(sch, target))


def main(first, count):
    tally, failed = Counter(), 0
    for seed in range(first, first + count):
        for case in (check_primitives, check_rule):
            try:
                case(seed, tally)
            except Exception as error:
                failed += 1
                notes = "".join(getattr(error, "__notes__", ()))
                print(f"{case.__name__}({seed}): {error!r}"[:200] if count > 1 else f"{error!r}\n{notes}", flush=True)
    print(f"{2 * count} cases, {failed} failed; used { ({k: n for k, n in tally.items() if isinstance(k, str)}) }")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
