"""Random programs with sizes, under random schedules, compared with the unscheduled program at each of a few sizes.

usage: python -m tests.fuzz.sizes FIRST_SEED COUNT
"""

import sys
from random import Random

import numpy as np

import sketchtune
from sketchtune import Error, Schedule
from sketchtune.analysis.runnable import require_runnable
from sketchtune.ir.sizes import has_ranges, size_variables
from sketchtune.language.func import at_sizes
from sketchtune.runtime.signature import Signature
from sketchtune.schedule.variants import edge_sizes
from tests.builder.building import fenced
from tests.fuzz.differential import assert_same, check_round_trips, main
from tests.fuzz.loops import LoopProgram
from tests.fuzz.programs import SIZES, Program, arguments
from tests.fuzz.schedules import OPENINGS, WEIGHTS, schedule_at_random

EARLY = "reverse_compute_at", "fuse_reduction_epilogue", "read_at", "cache_read"


class Extent(int):
    """A size plus a constant. It prints as that, and as a number it is the greatest value."""

    def __new__(cls, value, name, offset=0):
        self = super().__new__(cls, value)
        self.name, self.offset = name, offset
        return self

    def __add__(self, other):
        return Extent(int(self) + other, self.name, self.offset + other) if type(other) is int else int(self) + other

    def __sub__(self, other):
        return self + -other

    def __repr__(self):
        return f"({self.name} + {self.offset})" if self.offset else self.name

    __str__ = __repr__


class SizedRandom(Random):
    """Where a program draws an extent, this often gives it a size instead."""

    def __init__(self, seed):
        super().__init__(seed)
        self.sizes = [Extent(self.choice(SIZES[2:][::-1]), name) for name in "nmq"[: self.choice([1, 2, 2, 3])]]

    def choice(self, options):
        is_extent = len(options) > 6 and tuple(options[:7]) == SIZES[:7]
        return super().choice(self.sizes if is_extent and self.random() < 0.6 else options)

    def choices(self, options, weights=None, *, k):
        return super().choices(options, weights, k=k) if weights else [self.choice(options) for _ in range(k)]


class Sized:
    def signature(self, params):
        sizes = [f"{size} = T.int32()" for size in self.rng.sizes]
        buffers = [f'{t.name} = T.match_buffer({t.name}_, {t.shape}, "{t.dtype}")' for t in params]
        return [f"{t.name}_: T.handle" for t in params], sizes + buffers

    def is_fixed(self, *extents):
        return not any(isinstance(extent, Extent) for extent in extents)


class SizedProgram(Sized, Program):
    pass


class SizedLoopProgram(Sized, LoopProgram):
    pass


def check_case(seed, tally, weights=WEIGHTS):
    """Of four seeds, one gets a candidate of the rules, and one is scheduled before its sizes have ranges."""
    rng, has_loops, how = SizedRandom(seed), seed % 3 == 2, ("by hand", "by hand", "symbolic", "rules")[seed % 4]
    script = (program := (SizedLoopProgram if has_loops else SizedProgram)(rng)).script()
    sch, context = None, {}
    try:
        func = sketchtune.parse(script)
        ends = {size.name: int(size) for size in rng.sizes if size.name in map(str, size_variables(func))}
        context["ranges"] = ranges = runnable_ranges(func, ends, rng)
        tally["a program with sizes", bool(ranges)] += 1
        if not ranges:
            return
        sch = Schedule(func if how == "symbolic" else func.specialize(ranges))
        if how == "rules":
            sch = rng.choice(sketchtune.design_space(sch.original)).sample(seed)
        else:
            kind = program.chosen[-1].__name__ if has_loops and rng.random() < 0.7 else None
            schedule_at_random(sch, Random(seed), rng.randint(0, 12), tally, OPENINGS.get(kind, ()), weights)
        kernel = sketchtune.build(sch.func.specialize(ranges) if how == "symbolic" else sch)
        for end in (-1, 0, None, None):  # The largest goes first, and leaves its values in the workspace.
            context["sizes"] = sizes = {n: rng.choice(r) if end is None else r[end] for n, r in ranges.items()}
            try:
                fixed = func.specialize(sizes)
            except Error:  # a constant divided by 0
                continue
            compare(kernel, fixed, sizes, seed, tally)
            if (how == "symbolic" or seed % 5 == 0) and end != -1 and is_runnable(fixed):
                compare(sketchtune.build(sch.func.specialize(sizes)), fixed, sizes, seed, tally)
        if seed % 5 == 1:
            check_round_trips(sch)
    except Exception as error:
        # A consumer may run early and then again, and a cache may copy what is never used. A scheduled program that
        # is specialised counts as written so, and may do neither.
        is_respecialised = sch and (how == "symbolic" or seed % 5 == 0)
        if is_respecialised and "nothing has written" in str(error) and any(name in str(sch.trace) for name in EARLY):
            return
        if is_respecialised and "ZeroDivisionError" in str(error):  # Unrolling has made a constant of `k % n`.
            return
        error.add_note(f"seed {seed}, {context}\n{script}\n" + (f"{sch.trace}\n\n{sch.func.script()}" if sch else ""))
        raise


def runnable_ranges(func, ends, rng):
    """Ranges that start as low as the program allows, or at 1."""
    for start in (0, 1, 3)[rng.random() < 0.4 :]:
        ranges = {name: range(start, end + 1) for name, end in ends.items()}
        try:
            ranged = func.specialize(ranges)
            if all(is_runnable(at_sizes(ranged, sizes)) for sizes in edge_sizes(ranged)):
                return ranges
        except Error:  # an extent below 0
            pass
    return {}


def is_runnable(func):
    try:
        require_runnable(func)
    except Error:
        return False
    return True


def compare(kernel, fixed, sizes, seed, tally):
    """The kernel gives what the fixed program does, or fails as it does. Each array touches a guard page."""
    expected = arguments(fixed, seed)
    for param, array in zip(fixed.params, expected):
        if param.name.startswith("UPTO") and seed % 7:  # Labels then mostly fit their table.
            np.minimum(array, max(min(sizes.values()) - 1, 0), out=array)
    actual = [fenced(array, ("start", "end")[seed % 8 > 1]) for array in expected]
    numbers = [sizes[param.name] for param in Signature(kernel.func).params[len(actual) :]]
    try:
        sketchtune.evaluate(fixed, *expected)
    except Error as error:
        tally["a call", False] += 1
        try:
            kernel(*actual, *numbers)
        except Error:
            return
        assert not (has_ranges(kernel.func) and "out of bounds" in str(error)), "it was not refused"
    else:
        tally["a call", True] += 1
        kernel(*actual, *numbers)
        assert_same(fixed, actual, expected)


if __name__ == "__main__":
    sys.exit(main(check_case, *map(int, sys.argv[1:])))
