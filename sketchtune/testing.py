"""Tools for testing a design space against the programs that its sketches should give."""

import difflib
import pprint
from collections.abc import Mapping, Sequence
from typing import Any

from sketchtune.cost_model.features import describe
from sketchtune.errors import ScheduleError
from sketchtune.language.func import PrimFunc, parse
from sketchtune.schedule.schedule import Schedule
from sketchtune.space import Sketch
from sketchtune.space.sketch import AFTERWARDS, sites_of
from sketchtune.target import Target

__all__ = ["check_sketches", "print_features", "print_sketches"]

Decisions = Sequence[tuple[str, Any]]


def check_sketches(
    func: PrimFunc,
    sketches: Sequence[Sketch],
    expected_mods: Sequence[PrimFunc | Mapping[str, PrimFunc] | str],
    expected_decisions: Sequence[Decisions],
) -> None:
    """Assert that each expected program is what one sketch gives for its (kind, value) decisions, in any order.

    The `AssertionError` shows a diff against the sketch that comes closest.
    """
    if not len(sketches) == len(expected_mods) == len(expected_decisions):
        raise AssertionError(
            f"{len(sketches)} sketches, but {len(expected_mods)} expected programs "
            f"and {len(expected_decisions)} lists of decisions"
        )
    if any(sketch.func != func for sketch in sketches):
        raise AssertionError(f"the sketches are not those of {func.name}")
    left = list(sketches)
    for number, (mod, decisions) in enumerate(zip(expected_mods, expected_decisions)):
        expected = parse(mod) if isinstance(mod, str) else mod if isinstance(mod, PrimFunc) else mod["main"]
        differences = {sketch: _difference(sketch, expected, decisions) for sketch in left}
        closest = min(left, key=lambda sketch: differences[sketch][0])
        if differences[closest][0]:
            raise AssertionError(f"no sketch gives expected program {number}; the closest {differences[closest][1]}")
        left.remove(closest)


def _difference(sketch: Sketch, expected: PrimFunc, decisions: Decisions) -> tuple[float, str]:
    """How far a sketch is from giving the program, 0 if it does, and why."""
    own, wanted = [site.kind for site in sketch.sites[: len(sketch.own_sites)]], [kind for kind, _ in decisions]
    # Which sites a planner has depends on its decisions.
    if own != wanted[: len(own) if sketch.planners else None]:
        return float("inf"), f"has the sites {[site.kind for site in sketch.sites]}, not {wanted}"
    try:
        actual = sketch.apply([value for _, value in decisions]).func
    except ScheduleError as refusal:
        return 1e9, f"refuses the decisions: {refusal}"
    if actual == expected:
        return 0, ""
    texts = expected.script().splitlines(), actual.script().splitlines()
    diff = list(difflib.unified_diff(*texts, "expected", "actual", lineterm=""))
    return 1 + len(diff), "differs so:\n" + "\n".join(diff)


def print_sketches(sketches: Sequence[Sketch], seed: int = 0) -> None:
    """Print Python that defines `expected_mods` and `expected_decisions` for these sketches, to paste into a test."""
    all_decisions = []
    for number, sketch in enumerate(sketches):
        sites = [site for site in sites_of(sketch.sample(seed).trace) if not site.name.startswith(f"{AFTERWARDS}#")]
        values = [site.decision for site in sites]
        func = sketch.apply(values).func
        print(PrimFunc(f"sketch_{number}", func.buffers, func.root, func.attrs).script().rstrip(), end="\n\n\n")
        all_decisions.append([(site.kind, site.decision) for site in sites])
    print(f"expected_mods = [{', '.join(f'sketch_{number}' for number in range(len(sketches)))}]")
    print(f"expected_decisions = {pprint.pformat(all_decisions, width=100)}")


def print_features(schedule: Schedule, target: Target | str = "cpu") -> None:
    """Print what the cost model knows of each store of a schedule: its estimate, and each feature with its meaning."""
    for store, features, seconds in describe(schedule.func, Target.of(target)):
        print(f"{store.accesses[0].buffer.name}: about {seconds:.3g} s")
        for name, value, meaning in features:
            print(f"  {name:24}{value:12.5g}  {meaning}")
