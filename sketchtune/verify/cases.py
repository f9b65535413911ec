"""Choosing the inputs that tell a right kernel from a wrong one.

No tolerance can notice one dropped term in a long float32 sum. On small whole numbers, though, every order of a sum of
products gives the same exact result. So a program with such sums is checked on whole numbers, and one with anything
else on reals: one case or two. Sums of 8-bit integers get one more, at the ends of their range. So do sums of floats,
on harsh inputs, where a careless order of additions would show. An algorithm is always checked on reals too.
A length that masks some of the work is also tried at its edges.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, pairwise, product
from typing import NamedTuple

import numpy as np

from sketchtune.errors import BoundsError, Error
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.trace import Trace
from sketchtune.verify.inputs import Between, Extremes, Harsh, Reals, Source, Uses, Whole, fill
from sketchtune.verify.lengths import edge_lengths, usual_lengths
from sketchtune.verify.native_reference import TIMEOUT, EndlessLoopError
from sketchtune.verify.reference import Reference, Tolerance, poisoned
from sketchtune.verify.rounding import Rounding, Values, epsilon

AMPLITUDES = (3, 2, 1)  # of whole inputs; the largest that keeps sums exact is used. 3 allows a million terms.
# Of real inputs: the largest with which nothing overflows, and rounding errors do not grow from stage to stage.
SCALES = (1, 1 / 4, 1 / 16, 1 / 64, 1 / 256)
DOMINANT = 16  # an input so much larger than the others exceeds their squares too
FEW_UNKNOWN = 0.01  # inputs that leave at most this share of an output NaN are good enough
MOSTLY = 0.5
EDGES = 6  # the most constants of a program that are tried as the edge of a function's domain
PROBE, HARSH_EFFORT = 0.02, 0.1  # shares of the effort: to see whether inputs suit a program, and for the harsh case
EDGE_EFFORT = 0.1  # the share of the effort for each case on the edges of the lengths
OPTIONAL_PATIENCE = 0.05  # the share of the timeout for a case that can be left out, if a loop does not end on it
MOST_HARSH_BYTES = 1 << 30  # larger programs get no harsh case, which needs another copy of the inputs


class Inputs(Enum):
    WHOLE = auto()
    REAL = auto()
    HARSH = auto()
    EDGE = auto()


class Case(NamedTuple):
    reference: Reference
    arrays: list[Array]  # to call a kernel on
    inputs: Inputs
    sizes: tuple[int, ...] = ()  # of the call, if the program has ranges


def retypes(traces: Iterable[Trace]) -> bool:
    return any(instruction.name == "unsafe_set_dtype" for trace in traces for instruction in trace.instructions)


@dataclass
class Chooser:
    """Makes the cases of one program. `effort` scales the work that goes into their references."""

    func: PrimFunc
    longest_chain: int  # the most terms that the target's kernels add one after another
    given: Mapping[Buffer, Array]
    tolerance: Tolerance
    seed: int
    allocate: Callable[[Buffer], Array]
    effort: float
    timeout: float = TIMEOUT  # for a loop that may never end
    sizes: tuple[int, ...] = ()  # at which `func` is a program with ranges

    def __post_init__(self) -> None:
        self.uses = Uses(self.func)
        self.read = [buffer for buffer, param in zip(self.func.buffers, self.func.params) if param.role != "output"]
        self.outputs = {buffer: self.allocate(buffer) for buffer in self.func.buffers if buffer not in self.read}

    def cases(self, retyped: bool) -> list[Case]:
        """Make the cases to check kernels on. The first has the inputs to time on.

        Half floats and `retyped` schedules need reals too, since small whole numbers come through any type unharmed.
        """
        sources, rounding = self.whole_numbers()
        has_halves = any(buffer.dtype in dtypes.HALVES for buffer in rounding.buffers)
        cases = self.usual_cases(sources, rounding, needs_reals=bool(self.given) or retyped or has_halves)
        if rounding.has_sums:
            # The user's tolerances, and those of narrower types, are meant for the user's data.
            is_own = retyped or self.tolerance != Tolerance()
            cases += self.extreme_cases(sources) + ([] if is_own else self.harsh_cases(sources))
        return cases + self.edge_cases(cases[0])

    def cases_for_algorithms(self, usual: list[Case]) -> list[Case]:
        """Choose among the `usual` cases for kernels whose sums may not be exact, and add one on reals if need be.

        Whole numbers still serve where the results are whole too, and no step can make much of a small error.
        """
        real = next((case for case in usual if case.inputs is Inputs.REAL), None) or self.real_case()
        whole = [case for case in usual if case.inputs is Inputs.WHOLE and case.reference.is_exact]
        harsh = [case for case in usual if case.inputs in (Inputs.HARSH, Inputs.EDGE)]
        whole = [] if real.reference.jumps else whole
        return [real, *whole, *harsh] if real is usual[0] else [*whole, real, *harsh]

    def new_arrays(self) -> list[Array]:
        """Allocate the arrays of one case. All cases share their outputs."""
        return [self.outputs[b] if b in self.outputs else self.allocate(b) for b in self.func.buffers]

    def whole_numbers(self) -> tuple[dict[Buffer, Source], Rounding]:
        def source(buffer: Buffer, amplitude: int) -> Source:
            if dtypes.is_float(buffer.dtype) and buffer not in self.uses.ranges:
                return Whole(-amplitude, amplitude, zero=False)
            return self.given.get(buffer, self.uses.whole(buffer))

        options = [{buffer: source(buffer, amplitude) for buffer in self.read} for amplitude in AMPLITUDES]
        rated = [(sources, self._rounding(sources)) for sources in options]
        return max(rated, key=lambda option: (not option[1].overflows, option[1].exact_sums))

    def usual_cases(self, sources: dict[Buffer, Source], rounding: Rounding, needs_reals: bool) -> list[Case]:
        """Make a case on whole numbers if its sums are exact, and one on reals if that alone would miss faults."""
        if not rounding.exact_sums or rounding.overflows or rounding.jumps:
            return [self.real_case()]
        rounds = any(values.worst for values in rounding.buffers.values())
        cases = [self.real_case()] if needs_reals or rounds or rounding.selects else []
        exact = self.optional_case(sources, rounding, Inputs.WHOLE)
        # Whole numbers cancel to exactly 0, or are negative, where the program may not expect it.
        return [*cases, exact] if exact and not exact.reference.unknown_share() else cases or [self.real_case()]

    def extreme_cases(self, sources: dict[Buffer, Source]) -> list[Case]:
        """Make a case with the 8-bit inputs at their extremes, if there are such and the program can take them."""
        free = [buffer for buffer in self.read if buffer not in self.given and buffer not in self.uses.ranges]
        extremes = {b: Extremes(*dtypes.limits(b.dtype)) for b in free if b.dtype in ("int8", "uint8")}
        if not extremes:
            return []
        sources = {**sources, **extremes}
        case = self.optional_case(sources, self._rounding(sources), Inputs.WHOLE)
        return [case] if case and not case.reference.unknown_share() else []

    def harsh_cases(self, sources: dict[Buffer, Source]) -> list[Case]:
        """Make a case on `Harsh` floats, if the program is continuous and rounding explains most results on them."""
        floats = [b for b in self.read if dtypes.is_float(b.dtype) and b not in self.uses.ranges and not b.scalar]
        if not floats or self.func.nbytes > MOST_HARSH_BYTES:
            return []
        # About 200 in float32, which leaves two thirds of the digits to the contrast.
        offset = max(epsilon(buffer.dtype) for buffer in floats) ** (-1 / 3)
        sources = sources | {buffer: Harsh(offset, max([1, *buffer.shape][-1], 1)) for buffer in floats}
        rounding = self._rounding(sources)
        case = None if rounding.jumps else self.optional_case(sources, rounding, Inputs.HARSH, HARSH_EFFORT)
        return [case] if case and not case.reference.is_fragile and case.reference.unknown_share() <= MOSTLY else []

    def edge_cases(self, usual: Case) -> list[Case]:
        """Make cases that share the arrays of a usual one, but for lengths of 0, of 1 and of all their capacity."""
        cases, shared = list[Case](), dict(zip(self.func.buffers, usual.arrays))
        for lengths in edge_lengths(self.uses.lengths):
            sources: dict[Buffer, Source] = {buffer: lengths.get(buffer, shared[buffer]) for buffer in self.read}
            arrays = [self.allocate(buffer) if buffer in lengths else array for buffer, array in shared.items()]
            with suppress(Error):  # Such a length may be out of bounds where it is an index too.
                cases.append(self.case(sources, arrays, self._rounding(sources), Inputs.EDGE, EDGE_EFFORT))
        return cases

    def lone_case(self) -> list[Case]:
        """Make one case for a size at an edge of a range, unless the program has no value there, as a mean of none."""
        with suppress(Error):
            return [self.real_case()._replace(inputs=Inputs.EDGE)]
        return []

    def optional_case(
        self, sources: dict[Buffer, Source], rounding: Rounding, inputs: Inputs, share: float = 1
    ) -> Case | None:
        """Make a case on new arrays, or return None if the program cannot be evaluated on such inputs."""
        try:
            return self.case(sources, self.new_arrays(), rounding, inputs, share)
        except Error:
            return None

    def real_case(self) -> Case:
        arrays = self.new_arrays()
        tried: list[tuple[float, dict[Buffer, Source]]] = []
        problem, kind = "", Error
        for count, sources in enumerate(self._real_options()):
            try:
                case = self.case(sources, arrays, self._rounding(sources), Inputs.REAL, PROBE if count else 1)
            except Error as error:
                problem, kind = str(error), BoundsError if isinstance(error, BoundsError) else Error
                if isinstance(error, EndlessLoopError):  # Each further try could take as long.
                    problem += ". Correct its condition, or tune with a longer timeout= if it is only slow"
                    break
                continue
            share = case.reference.unknown_share()
            tried.append((max(share, MOSTLY * case.reference.is_fragile), sources))
            if tried[-1][0] <= FEW_UNKNOWN:
                if not count:
                    return case
                break
        if tried:
            share, sources = min(tried, key=lambda option: option[0])
            if share <= MOSTLY:
                return self.case(sources, arrays, self._rounding(sources), Inputs.REAL)
            problem = f"{share:.0%} of an output is NaN, or overflows on the way, or is lost in rounding errors"
        names = ", ".join(f"{buffer.name!r}: ..." for buffer in self.read)
        raise kind(
            f"{self.func.name} cannot be checked on {'the given' if self.given else 'random'} inputs: {problem}. "
            f"Pass arrays that suit it, as inputs={{{names}}}; for a model, example inputs of the model"
        )

    def case(
        self, sources: dict[Buffer, Source], arrays: list[Array], rounding: Rounding, inputs: Inputs, share: float = 1
    ) -> Case:
        """Fill `arrays` from `sources`, and compute their reference with this `share` of the effort."""
        rng = np.random.default_rng(self.seed)
        for buffer, array in zip(self.func.buffers, arrays):
            if buffer in sources:
                fill(array, sources[buffer], rng)
        # The outputs stay untouched here, so that a fork has none of their pages to copy.
        initial = [array if buffer in sources else poisoned(array) for buffer, array in zip(self.func.buffers, arrays)]
        effort, harsh = share * self.effort, inputs is Inputs.HARSH
        timeout = self.timeout * (1 if inputs is Inputs.REAL else OPTIONAL_PATIENCE)
        return Case(
            Reference(self.func, initial, rounding, self.tolerance, rng, effort, harsh, timeout),
            arrays,
            inputs,
            self.sizes,
        )

    def _real_options(self) -> Iterator[dict[Buffer, Source]]:
        """Yield choices of real inputs, from those that test most to those that most programs can take."""

        def source(buffer: Buffer, scale: float, careful: bool) -> Source:
            if buffer in self.given:
                return self.given[buffer]
            if not dtypes.is_float(buffer.dtype) or (careful and buffer in self.uses.ranges):
                return self.uses.whole(buffer)
            return Reals(scale, signed=not (self.uses.has_while or (careful and buffer in self.uses.need_positive)))

        def option(scale: float, careful: bool = False) -> dict[Buffer, Source]:
            return {buffer: source(buffer, scale, careful) for buffer in self.read}

        safe = next((scale for scale in SCALES if not self._rounding(option(scale)).overflows), SCALES[0])
        seen = []
        for scale in dict.fromkeys(chain([safe], SCALES)):
            for sources in (option(scale), option(scale, careful=True)):
                if (generated := [s for s in sources.values() if not isinstance(s, np.ndarray)]) not in seen:
                    seen.append(generated)
                    yield sources
        # A stop may come before its start among the parameters.
        if len(lengths := {b: n for b, n in reversed(self.uses.lengths.items()) if b not in self.given}) > 1:
            yield option(safe) | usual_lengths(lengths)
        # Integers are often flags, and may be multiplied by a huge number, as an attention's mask is.
        integers = [b for b in self.read if b.dtype in dtypes.INTEGERS and b not in (*self.given, *self.uses.ranges)]
        if integers:
            yield option(safe) | dict.fromkeys(integers, Whole(0, 1))
        # Lengths may add up to an index, where the program finds its own row pointers.
        if counts := [b for b in self.read if b in self.uses.ranges and b not in (*self.given, *self.uses.pointers)]:
            yield option(safe, careful=True) | dict.fromkeys(counts, Whole(0, 1))
        # The root of a difference, such as a variance, needs one side to outweigh the other.
        careful = option(safe, careful=True)
        free = [b for b in self.read if b in self.uses.need_positive and isinstance(careful[b], Reals)]
        for buffer in free:
            yield {**careful, buffer: source(buffer, DOMINANT * safe, careful=True)}
        # The edge of a domain is often one of the program's constants, as in log(x - 273.15).
        edges = [0, *self.uses.constants[-EDGES:]]
        ranges = [(edges[-1] + 1, DOMINANT * (edges[-1] + 1)), *reversed(list(pairwise(edges)))]
        for sign, (lo, hi) in product((1, -1), ranges if free else ()):
            for chosen in dict.fromkeys([tuple(free), *zip(free[:EDGES])]):
                yield careful | dict.fromkeys(chosen, Between(sign * lo, sign * hi))

    def _rounding(self, sources: dict[Buffer, Source]) -> Rounding:
        return Rounding(self.func, {buffer: _values(source) for buffer, source in sources.items()}, self.longest_chain)


def _values(source: Source) -> Values:
    match source:
        case Whole(lo, hi):
            return Values(max(-lo, hi))
        case Reals() | Between() | Harsh():
            return Values(source.bound, whole=False)
    extremes = np.fmin.reduce(source, None, initial=0), np.fmax.reduce(source, None, initial=0)
    return Values(max(abs(float(extreme)) for extreme in extremes), whole=not dtypes.is_float(source.dtype.name))
