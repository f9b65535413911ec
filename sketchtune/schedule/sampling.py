"""The kinds of sampling site, which draw, check, repair and mutate decisions, and the `Decider` that makes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import comb, isqrt, log, prod, sqrt
from random import Random
from typing import Any, TypeAlias

from sketchtune.errors import ScheduleError

INLINE, ROOT = -2, -1

# An uneven tiling may cover this much more than its loop: enough to reach a smooth number from any prime.
MAX_OVERHANG = 0.12
RANDOM_SHARE = 0.6  # of the draws at a site that has a usual decision; with more, too few are of any use as parents


@cache
def divisors(number: int) -> list[int]:
    small = [d for d in range(1, isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


@cache
def _prime_factors(number: int) -> list[int]:
    if number == 1:
        return []
    prime = divisors(number)[1]
    return [prime, *_prime_factors(number // prime)]


@dataclass(frozen=True, slots=True)
class Tiles:
    """Ways to split `extent` into `levels` factors. Unless `perfect`, the outermost is rounded up."""

    extent: int
    levels: int
    max_innermost: int
    perfect: bool

    @property
    def size(self) -> int:
        """The number of perfect tilings."""
        if self.levels == 1:
            return 1
        rests = [_prime_factors(self.extent // d) for d in divisors(self.extent) if d <= self.max_innermost]
        return sum(prod(comb(r.count(p) + self.levels - 2, self.levels - 2) for p in set(r)) for r in rests)

    def allows(self, factors: Any) -> bool:
        if not isinstance(factors, list) or len(factors) != self.levels:
            return False
        if not all(type(factor) is int and factor > 0 for factor in factors):
            return False
        # A decision that is given may exceed `max_innermost`, which only limits what is drawn.
        return prod(factors) == self.extent if self.perfect else factors[0] == -(-self.extent // prod(factors[1:]))

    def sample(self, rng: Random) -> list[int]:
        total = self.extent
        if not self.perfect and rng.random() < 1 / len(divisors(total)):  # pad more often if it has few divisors
            total += rng.randint(0, int(total * MAX_OVERHANG))
        if self.levels == 1:
            return [self.extent]
        factors = [1] * self.levels
        factors[-1] = rng.choice([d for d in divisors(total) if d <= self.max_innermost])
        primes = _prime_factors(total // factors[-1])
        for prime in sorted(set(primes)):  # Stars and bars makes every way to share out its powers equally likely.
            slots = primes.count(prime) + self.levels - 2
            bars = [-1, *sorted(rng.sample(range(slots), self.levels - 2)), slots]
            for level in range(self.levels - 1):
                factors[level] *= prime ** (bars[level + 1] - bars[level] - 1)
        return self._covering(factors[1:])

    def repairs(self, factors: Any) -> Iterable[list[int]]:
        if isinstance(factors, list) and len(factors) == self.levels:
            inner: list[int] = []
            for wanted in reversed(factors[1:]):
                left = -(-self.extent // prod(inner))
                options = divisors(left) if self.perfect else [min(wanted, left)]
                options = [d for d in options if inner or d <= self.max_innermost]
                inner.insert(0, min(options, key=lambda d: abs(log(d / wanted))))
            yield self._covering(inner)

    def mutate(self, factors: list[int], rng: Random) -> list[int]:
        """Move a divisor from one level to another."""
        if self.levels == 1 or self.extent == 1 or (not self.perfect and rng.random() < 0.1):
            return self.sample(rng)
        source = rng.choice([level for level, factor in enumerate(factors) if factor > 1])
        sink = rng.choice([level for level in range(self.levels) if level != source])
        room = self.max_innermost // factors[sink] if sink == self.levels - 1 else factors[source]
        moved = rng.choice([d for d in divisors(factors[source])[1:] if d <= room] or [1])
        factors = list(factors)
        factors[source] //= moved
        factors[sink] *= moved
        return self._covering(factors[1:])

    def _covering(self, inner: list[int]) -> list[int]:
        """Add the outermost factor that covers the extent, then shrink each inner one as far as it still does."""
        factors = [-(-self.extent // prod(inner)), *inner]
        for level in range(1, self.levels):
            factors[level] = -(-self.extent // (prod(factors) // factors[level]))
        return factors

    def __str__(self) -> str:
        return f"{self.levels} positive factors " + (
            f"of {self.extent}" if self.perfect else f"just over {self.extent}"
        )


@dataclass(frozen=True, slots=True)
class PartitionedTiles:
    """The perfect tilings in which the product of the factors from `position` on is a multiple of `multiple`.

    If there is none, the only decision leaves the loop whole.
    """

    tiles: Tiles
    position: int
    multiple: int

    @property
    def size(self) -> int:
        extent, inner = self.tiles.extent, self.tiles.levels - self.position
        parts = [part for part in divisors(extent) if part % self.multiple == 0]
        return sum(_tilings(extent // part, self.position) * _tilings(part, inner) for part in parts) or 1

    def allows(self, factors: Any) -> bool:
        if self.tiles.extent % self.multiple:
            return self.tiles.allows(factors) and factors[0] == self.tiles.extent
        return self.tiles.allows(factors) and prod(factors[self.position :]) % self.multiple == 0

    def sample(self, rng: Random) -> list[int]:
        rest, left = divmod(self.tiles.extent, self.multiple)
        if left:
            return [self.tiles.extent, *[1] * (self.tiles.levels - 1)]
        factors = Tiles(rest, self.tiles.levels, rest, True).sample(rng)
        for prime in _prime_factors(self.multiple):
            factors[rng.randrange(self.position, len(factors))] *= prime
        return factors

    def repairs(self, factors: Any) -> Iterable[list[int]]:
        return filter(self.allows, self.tiles.repairs(factors))

    def mutate(self, factors: list[int], rng: Random) -> list[int]:
        moved = self.tiles.mutate(factors, rng)
        return moved if self.allows(moved) else self.sample(rng)

    def __str__(self) -> str:
        return f"{self.tiles}, of which those from position {self.position} on make a multiple of {self.multiple}"


def _tilings(extent: int, levels: int) -> int:
    return Tiles(extent, levels, extent, True).size if levels else int(extent == 1)


@dataclass(frozen=True, slots=True)
class Options:
    """Positions in a list of candidates."""

    weights: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.weights)

    def allows(self, position: Any) -> bool:
        return type(position) is int and 0 <= position < self.size

    def sample(self, rng: Random) -> int:
        return rng.choices(range(self.size), self.weights)[0]

    def repairs(self, position: Any) -> Iterable[int]:
        return [self.size - 1] if type(position) is int else []

    def mutate(self, position: int, rng: Random) -> int:
        """Draw another position, by the square roots of the weights, so that unlikely ones are reached too."""
        weights = [0 if other == position else sqrt(weight) for other, weight in enumerate(self.weights)]
        return rng.choices(range(self.size), weights)[0] if any(weights) else position

    def __str__(self) -> str:
        return f"a position from 0 to {self.size - 1}"


@dataclass(frozen=True, slots=True)
class Values:
    """Sizes in ascending order, or words. The decision is the value itself, so it keeps its meaning at other sizes."""

    options: tuple[Any, ...]
    usual: Any = None

    @property
    def size(self) -> int:
        return len(self.options)

    def allows(self, value: Any) -> bool:
        return type(value) in (int, str) and value in self.options

    def sample(self, rng: Random) -> Any:
        return rng.choice(self.options) if self.usual is None or rng.random() < RANDOM_SHARE else self.usual

    def repairs(self, value: Any) -> Iterable[Any]:
        return [nearest(self.options, value)]

    def mutate(self, value: Any, rng: Random) -> Any:
        """Move to another option; of sizes, mostly to a near one."""
        here = self.options.index(value)
        weights = [(n != here) / (1 if isinstance(value, str) else abs(n - here) or 1) for n in range(self.size)]
        return rng.choices(self.options, weights)[0] if self.size > 1 else value

    def __str__(self) -> str:
        return f"one of {list(self.options)}"


def nearest(options: Sequence[Any], value: Any) -> Any:
    """The size among the options that is nearest by ratio. A word that is not among them gives the first."""
    if value in options:
        return options[options.index(value)]
    if not isinstance(value, int | float) or isinstance(options[0], str):
        return options[0]
    return min(options, key=lambda option: abs(log((abs(option) + 0.5) / (abs(value) + 0.5))))


@dataclass(frozen=True, slots=True)
class Locations:
    """Where to compute a block: `INLINE`, `ROOT`, or a loop's position. Legality is slow to test, so it is lazy."""

    offered: tuple[int, ...]
    is_legal: Callable[[int], bool]

    @property
    def size(self) -> int:
        return sum(map(self.is_legal, self.offered))

    def allows(self, position: Any) -> bool:
        return type(position) is int and position in self.offered and self.is_legal(position)

    def sample(self, rng: Random) -> int:
        return next(filter(self.is_legal, rng.sample(self.offered, len(self.offered))))

    def repairs(self, position: Any) -> Iterable[int]:
        """Offer the legal locations further out, nearest first. The last is the root, which is always legal."""
        outer = [p for p in reversed(self.offered) if type(position) is int and ROOT <= p < max(position, 0)]
        return filter(self.is_legal, outer)

    def mutate(self, position: int, rng: Random) -> int:
        return rng.choice([other for other in self.offered if other != position] or [position])

    def __str__(self) -> str:
        return f"one of {list(filter(self.is_legal, self.offered))}"


Choices: TypeAlias = Tiles | PartitionedTiles | Options | Values | Locations


class Decider:
    """Makes the decisions that a primitive is not given: those of the `script` in turn, then random ones.

    With `repair`, a scripted decision that does not fit its site becomes the nearest one that does.
    """

    def __init__(self, rng: Random, script: Iterable[Any] = (), repair: bool = False) -> None:
        self.rng = rng
        self.script = iter(script)
        self.repair = repair

    def decide(self, choices: Choices, given: Any) -> Any:
        decision = next(self.script, None) if given is None else given
        if decision is None:
            return choices.sample(self.rng)
        decision = list(decision) if isinstance(decision, list | tuple) else decision
        if choices.allows(decision):
            return decision
        if not self.repair:
            raise ScheduleError(f"the decision {decision!r} does not fit its site, which takes {choices}")
        for repaired in choices.repairs(decision):
            return repaired
        return choices.sample(self.rng)
