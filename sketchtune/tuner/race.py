"""Picking a winner by timing in turns, so that neither luck nor a busier moment decides.

Tuning races records on a runner, and `compile` races its guesses.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import count

from sketchtune.deadlines import in_seconds, is_past
from sketchtune.tuner.standings import Entrant, Standings

CONTENDERS = 5  # in a round; a turn costs a fifth of a trial, which has to be built
FEWEST_ROUNDS = 3  # the fewest whose median ignores an outlier


class Race(Standings[Entrant]):
    def __init__(self, time_each: Callable[[Sequence[Entrant], float], Mapping[Entrant, float | None]]) -> None:
        """`time_each` times each entrant once, by a deadline. None is a failure; one without a turn is missing."""
        super().__init__()
        self._time_each = time_each

    def time(self, entrants: Sequence[Entrant], deadline: float) -> dict[Entrant, float]:
        """Give each a turn in the current round. One that fails now is out for good."""
        if not entrants or is_past(deadline):
            return {}
        results = self._time_each(entrants, deadline)
        self.add(timed := {entrant: latency for entrant, latency in results.items() if latency})
        for entrant in results.keys() - timed.keys():
            self.disqualify(entrant)
        return timed

    def retime(self, former: Entrant | None, deadline: float) -> None:
        """Time the `former` leader again to measure the drift, and then the contenders together in a new round."""
        yardstick = [] if former is None else [former]
        self.time(yardstick, deadline)
        field = list(dict.fromkeys([*self.contenders(CONTENDERS), *yardstick]))
        if len(field) > 1 and not is_past(deadline):
            self.start_round()
            self.time(field, deadline)

    def final(self, seeded: Sequence[Entrant], seconds: float, deadline: float) -> dict[Entrant, float]:
        """Race the contenders and the `seeded` for so many seconds. Those that fall behind drop out.

        The result has the winner's median in this race, and the others' latencies to scale. It is empty if the
        deadline left one of the seeded without any timing, since it could then be outranked unfairly.
        """
        end, turns = in_seconds(seconds), defaultdict[Entrant, list[float]](list)
        finalists = field = list(dict.fromkeys([*seeded, *self.contenders(CONTENDERS)]))
        for number in count(1):
            self.start_round()
            for entrant, latency in self.time(field, deadline).items():
                turns[entrant].append(latency)
            if number == 1 and is_past(deadline) and not self.costs.keys() >= set(seeded):
                return {}
            field = self.contenders(CONTENDERS)
            finalists = finalists + field
            if not field or is_past(deadline) or (number >= FEWEST_ROUNDS and is_past(end)):
                break
        if (winner := self.leader) is None:
            return {}
        cost, latency = self.costs[winner], statistics.median(turns[winner] or [self.costs[winner]])
        # One that looks faster than the winner has had too few turns to be believed.
        believed = {e: own for e, own in self.costs.items() if e == winner or (e in finalists and own > cost)}
        return {entrant: latency * (own / cost) for entrant, own in believed.items()}
