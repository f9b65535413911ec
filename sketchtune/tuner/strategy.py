"""What the tuning loop needs of a search strategy. `search.py` has the default one, and here is the user's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sketchtune.deadlines import is_past
from sketchtune.errors import Error
from sketchtune.space import Rules, Sketch
from sketchtune.space.sketch import Postproc
from sketchtune.tuner.candidate import Candidate, Recipe, key_of
from sketchtune.tuner.makers import Maker

if TYPE_CHECKING:
    from sketchtune.database import Record

MAX_ASKS = 50  # for one batch, after which a strategy is taken to have nothing new


class Experience(NamedTuple):
    """What the database holds that can guide a new run."""

    tried: Sequence[tuple[str, list[object]]] = ()  # the sketch and decisions of every earlier trial
    records: Sequence[Record] = ()  # the most instructive of those trials
    hints: Sequence[Record] = ()  # fast records of similar workloads, or from other processors


class SearchStrategy(Protocol):
    rejections: Counter[str]  # why candidates could not be made, for the error if none can

    def resume(self, experience: Experience, deadline: float) -> None:
        """Take in what is known before the first batch."""

    def propose(self, count: int, deadline: float, used: float) -> list[Candidate]:
        """Up to `count` new candidates; none if the space is used up. `used` is the spent share of the budget."""

    def work(self) -> bool:
        """Do a little work ahead while candidates are built, and say whether there is more to do."""

    def learn(self, measured: Sequence[Candidate], leader: Candidate | None) -> None:
        """Take in the `latency` of each, which is None for a failure. `leader` is the fastest so far."""


@dataclass(frozen=True)
class SearchOptions:
    """What `tune` was told about the search."""

    rules: Rules = "default"
    seed: int | None = None
    cost_model: object = None
    mutators: object = "default"
    postprocs: Sequence[Postproc] = ()
    strategy: Callable[[list[Sketch], Random], Any] | None = None


class UsersStrategy:
    """What `strategy=` makes. It proposes sketches with decisions, and hears of the candidates that were measured."""

    def __init__(self, make: object, sketches: Sequence[Sketch], rng: Random, maker: Maker) -> None:
        self._own: Any = make(list(sketches), rng) if callable(make) else None
        if not all(callable(getattr(self._own, name, None)) for name in ("propose", "update")):
            raise Error(
                "strategy must be a class, or a function (sketches, rng), that makes an object with propose(count) and "
                f"update(candidates); not {make!r}"
            )
        self._sketches, self._rng, self._maker, self.rejections = sketches, rng, maker, maker.rejections
        self._spent: set[str] = set()

    def resume(self, experience: Experience, deadline: float) -> None:
        self._spent = {key_of(*trial) for trial in experience.tried}

    def propose(self, count: int, deadline: float, used: float) -> list[Candidate]:
        """Those that are rejected or were measured before are left out, and the strategy is asked again."""
        batch: list[Candidate] = []
        for _ in range(MAX_ASKS):
            if not (recipes := self._recipes(self._own.propose(count - len(batch)))[: count - len(batch)]):
                break
            for candidate in filter(None, self._maker.make(recipes, self._rng)):
                if candidate.key not in self._spent and self._maker.may_build(candidate):
                    batch.append(candidate)
                self._spent.add(candidate.key)
            if len(batch) == count or (batch and is_past(deadline)):
                break
        return batch

    def work(self) -> bool:
        return False

    def learn(self, measured: Sequence[Candidate], leader: Candidate | None) -> None:
        if measured:
            self._own.update(list(measured))

    def _recipes(self, proposed: Any) -> list[Recipe]:
        pairs = list(proposed) if isinstance(proposed, Iterable) else [proposed]
        for pair in pairs:
            if not (
                isinstance(pair, tuple) and len(pair) == 2 and pair[0] in self._sketches and isinstance(pair[1], dict)
            ):
                raise Error(f"a strategy proposes pairs of one of its sketches and a dict of decisions, not {pair!r}")
        return [Recipe(sketch, decisions, at_random=True) for sketch, decisions in pairs]
