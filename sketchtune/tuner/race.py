"""Timing records again, in turns, so that neither luck nor a busier moment decides which is best."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from sketchtune.database import Record
from sketchtune.runner import Runner
from sketchtune.tuner.progress import is_past
from sketchtune.tuner.standings import Standings

CONTENDERS = 5  # in a heat; a turn costs a fifth of a trial, which has to be built
FEWEST_TURNS = 3  # the fewest whose median ignores an outlier


def time_in_turns(
    runner: Runner, standings: Standings[Record], records: Sequence[Record], deadline: float | None
) -> dict[Record, float]:
    """One more timing of each, in the current heat. One that fails now is out for good."""
    if not records or is_past(deadline):
        return {}
    latencies = runner.compare([record.trace for record in records], seconds=0, deadline=deadline)
    timed = {record: latency for record, latency in zip(records, latencies) if latency}
    standings.add(timed)
    if not is_past(deadline):
        for record in set(records).difference(timed):
            standings.disqualify(record)
    return timed


def retime(runner: Runner, standings: Standings[Record], former: Record | None, deadline: float | None) -> None:
    """After a batch, the `former` leader's time shows the drift. Then a heat of the contenders shows who had luck."""
    yardstick = [former] if former else []
    time_in_turns(runner, standings, yardstick, deadline)
    field = list(dict.fromkeys([*standings.contenders(CONTENDERS), *yardstick]))
    if len(field) > 1 and not is_past(deadline):
        standings.start_heat()
        time_in_turns(runner, standings, field, deadline)


def race(
    runner: Runner, standings: Standings[Record], holder: Record | None, seconds: float, deadline: float | None
) -> dict[Record, float]:
    """The latencies of the contenders and of `holder`, the database's best. Those that fall behind get no more turns.

    The winner's is what it took in this race, and the others' are to scale.
    """
    end, turns = time.monotonic() + seconds, defaultdict[Record, list[float]](list)
    finalists = field = list(dict.fromkeys(filter(None, [holder, *standings.contenders(CONTENDERS)])))
    for turn in count(1):
        standings.start_heat()
        for record, latency in time_in_turns(runner, standings, field, deadline).items():
            turns[record].append(latency)
        if turn == 1 and holder not in standings.costs and is_past(deadline):
            return {}  # A result without the holder would outrank it.
        field = standings.contenders(CONTENDERS)
        finalists = finalists + field
        if not field or is_past(deadline) or (turn >= FEWEST_TURNS and time.monotonic() >= end):
            break
    if (winner := standings.leader) is None:
        return {}
    cost, latency = standings.costs[winner], statistics.median(turns[winner] or [standings.costs[winner]])
    # One that looks faster than the winner has had too few turns to be believed.
    believed = {r: own for r, own in standings.costs.items() if r == winner or (r in finalists and own > cost)}
    return {record: latency * (own / cost) for record, own in believed.items()}
