"""Guessing one program's kernel: neighbours' traces and the cost model name a few, and a brief race picks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice, takewhile, zip_longest
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from sketchtune.analysis.flops import flops
from sketchtune.builder import Compiled, compile_func
from sketchtune.deadlines import NEVER, in_seconds, is_past
from sketchtune.errors import Cause, Error
from sketchtune.ir.sizes import size_variables, usual_sizes
from sketchtune.language.func import PrimFunc, at_sizes
from sketchtune.runner import locks
from sketchtune.runner.interface import Measurement
from sketchtune.runner.options import ColdWeights
from sketchtune.runner.processes import in_worker
from sketchtune.runner.quick import QuickCheck, checkable_as
from sketchtune.schedule.trace import Trace
from sketchtune.space.generate import sketches_within
from sketchtune.target import Target
from sketchtune.tuner.adapt import adapt
from sketchtune.tuner.budget import ESTIMATING, SKETCHING
from sketchtune.tuner.candidate import Candidate
from sketchtune.tuner.race import Race
from sketchtune.tuner.ranking import BuiltInRanker
from sketchtune.tuner.search import EvolutionarySearch, best_by_model

if TYPE_CHECKING:
    from sketchtune.database import Record

# Seconds for each stage, after which it begins nothing new. With the imports, a fresh process then needs under two.
ADAPTING, BUILDING, RACING = 0.1, 0.3, 0.2
MAX_ENTRANTS = 8
LOCK_WAIT = 2.0  # seconds for which a race waits for the other workers to be ready for theirs

# In six models, a search of two to four generations ends within 2% of one of eight, and a race mostly gains 1 to 3%.
LAYER_WORK = 8  # in trees, as the search counts: three generations of plans
QUICK = 20e-6  # seconds. So quick a layer gets one generation.
SLIGHT = 50e-6  # seconds. So small a loss, a hundredth of a small model's time, is not worth a race.
# A layer that takes this many times its prediction is one that the cost model does not understand. A race gains there.
SURPRISE = 1.5


class Guess(NamedTuple):
    trace: Trace
    compiled: Compiled
    origin: str
    how: str  # it was chosen and checked, to follow "its kernel was"


@dataclass(eq=False)
class _Build:
    trace: Trace
    compiled: Compiled
    checked_code: Compiled  # the same, or for another CPU the same schedule built for this one


@dataclass
class Guesser:
    """It may be sent to a worker before it is called. With `cold`, the program is one of a model's many layers."""

    func: PrimFunc
    target: Target
    records: Sequence[Record]  # of the neighbours
    inputs: Mapping[str, Any] | None  # arrays to check on, by parameter
    cold: ColdWeights | None

    def __call__(self) -> Guess:
        """Return the fastest entrant that there is time to try. Where times would mean nothing, the first to pass."""
        self._check_target, self._errors = checkable_as(self.target), list[str]()
        is_timed = self._check_target == self.target
        with locks.working() if in_worker() else nullcontext():
            sketches = sketches_within(self.func, self.target, "default", in_seconds(SKETCHING))
            self._search = EvolutionarySearch(sketches, Random(0), BuiltInRanker(self.target, cold_cache=self.cold))
            self._check = self._check_target and QuickCheck(self.func, self._check_target, self.inputs, self.cold)
            faithful, field = self._adapted(), list[_Build]()
            if self.cold and is_timed and not faithful and (favourite := self._favourite()):
                build = next(self._builds([favourite]), None)
                if build and (seconds := self._rough_seconds(build)) is not None:
                    # The cost model ranks what planners make well enough. Of other candidates it may have missed any.
                    if seconds < SLIGHT + (
                        SURPRISE * favourite.predicted * _timed_share(self.func) if favourite.plans else 0
                    ):
                        return self._guess(build, [])
                    field.append(build)
            likely = best_by_model(self._search, MAX_ENTRANTS, in_seconds(ESTIMATING))
            builds = self._builds(dict.fromkeys(c for pair in zip_longest(faithful, likely) for c in pair if c))
            deadline = in_seconds(BUILDING)
            field += islice(builds, 1)
            while is_timed and not is_past(deadline) and (build := next(builds, None)):
                field.append(build)
        return self._guess(self._winner(field, builds), faithful.values())

    def _adapted(self) -> dict[Candidate, Record]:
        """Return the most faithful candidate for each neighbour whose trace can be adapted."""
        search, faithful, deadline = self._search, {}, in_seconds(ADAPTING)
        for record in self.records:
            if made := list(filter(None, search.add(adapt(record, search.sketches, search.rng), deadline))):
                faithful[made[0]] = record
            if is_past(deadline):
                break
        return faithful

    def _favourite(self) -> Candidate | None:
        """Return the best candidate of a short search, if it finds any."""
        search = self._search
        search.evolve(0, 1, NEVER)
        if search.population and search.population[0].predicted > QUICK:
            search.evolve(LAYER_WORK, 1, NEVER)
        return next(iter(search.pick(1)), None)

    def _rough_seconds(self, build: _Build) -> float | None:
        """Check a kernel, and return the time that it would take on all cores at best. None if it is wrong."""
        assert self._check
        result = self._check.rough_trial(build.compiled, build.trace, one_thread=in_worker())
        self._errors += [result.error] if result.error else []
        return result.latency and result.latency / (self.target.cores if in_worker() else 1)

    def _builds(self, entrants: Iterable[Candidate]) -> Iterator[_Build]:
        for sch in (candidate.schedule for candidate in entrants if self._search.maker.is_valid(candidate)):
            try:
                compiled = checked = compile_func(sch.func, self.target)
                if self._check_target and self._check_target != self.target:
                    checked = compile_func(sch.func, self._check_target)
            except Error as error:
                self._errors.append(f"{Cause.BUILD}: {error}")
            else:
                yield _Build(sch.trace, compiled, checked)

    def _winner(self, field: Sequence[_Build], reserves: Iterator[_Build]) -> _Build:
        race = Race[_Build](self._time_each)
        with locks.timing(None, LOCK_WAIT) if in_worker() else nullcontext():
            deadline = in_seconds(RACING)
            race.time(field, deadline)
            while not race.leader and (build := next(reserves, None)):
                race.time([build], NEVER)
            race.retime(None, deadline - RACING / 2)  # Only kernels that were quick to try get a second round.
        if race.leader:
            return race.leader
        errors = self._errors
        raise Error(f"{len(errors)} guesses failed, the first with {errors[0]}" if errors else "no guess was valid")

    def _time_each(self, field: Sequence[_Build], deadline: float) -> dict[_Build, float | None]:
        results: dict[_Build, float | None] = {}
        for build in takewhile(lambda _: not (any(results.values()) and is_past(deadline)), field):
            result = self._check.trial(build.checked_code, build.trace) if self._check else Measurement(1.0)
            self._errors += [result.error] if result.error else []
            results[build] = result.latency
        return results

    def _guess(self, winner: _Build, neighbours: Iterable[Record]) -> Guess:
        names = ", ".join(dict.fromkeys(record.workload.name for record in neighbours))
        how = f"chosen by estimate and from the records of {names}" if names else "chosen by estimate"
        if self._check_target != self.target:
            how += " and checked as built for this machine" if self._check_target else ", and has not been run"
        return Guess(winner.trace, winner.compiled, "neighbour" if names else "estimate", how)


def _timed_share(func: PrimFunc) -> float:
    """The share of a program's work at its upper ends, for which a prediction is, that it does where it is timed."""
    ends = usual_sizes(func), tuple(size.hi for size in size_variables(func.original))
    timed, most = (flops(at_sizes(func, sizes)) for sizes in ends)
    return timed / most if most else 1
