"""Sketches for other processes. Rules stay behind: a sketch travels as its `pickled` trace."""

import pickle
from collections.abc import Sequence
from functools import lru_cache
from random import Random
from typing import Any

from sketchtune.schedule.schedule import Schedule, replayed
from sketchtune.space import registry
from sketchtune.space.sketch import Sketch

KEPT = 64  # sketches in each process; a search soon keeps to far fewer


@lru_cache(KEPT)
def unpickled(sketch: bytes) -> Sketch:
    func, trace, target = pickle.loads(sketch)
    return Sketch(replayed(func, trace), target, registry.finish(target))


def candidate(sketch: bytes, decisions: Sequence[Any]) -> Schedule:
    return unpickled(sketch).candidate(Random(0), decisions)
