"""The user's say in how candidates are checked and timed, which is the same for every runner."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from sketchtune.errors import Error
from sketchtune.target.host import usable_cores

DEFAULT_TIMEOUT = 60.0  # seconds for one build or call; the limits are far tighter once a kernel is known
MAX_BUILDERS = 8  # by default: each holds about 60 MB, and timing, which is serial, cannot keep up with more


@dataclass(frozen=True)
class ColdWeights:
    """A value of `cold_cache`: only the constant weights are cold, as in a model with so many bytes of them."""

    model_bytes: int


@dataclass(frozen=True, kw_only=True)
class Options:
    inputs: Mapping[str, Any] | None = None
    rtol: float | None = None
    atol: float | None = None
    timeout: float | None = None
    workers: int | None = None
    cold_cache: bool | ColdWeights = False
    seed: int | None = 0

    def __post_init__(self) -> None:
        for name, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
                raise Error(f"{name} must be a number, 0 or more, not {tolerance!r}")
        if self.timeout is not None and not (isinstance(self.timeout, Real) and 0 < self.timeout < 1e9):
            raise Error(f"timeout must be a number of seconds above 0, not {self.timeout!r}")
        if self.workers is not None and not (isinstance(self.workers, Integral) and self.workers > 0):
            raise Error(f"workers must be a whole number, 1 or more, not {self.workers!r}")

    @property
    def timing(self) -> str:
        if isinstance(self.cold_cache, ColdWeights):
            return "model"
        return "cold" if self.cold_cache else "warm"

    @property
    def builders(self) -> int:
        """How many candidates to build at once, on the machine that reads this property."""
        return self.workers or min(usable_cores(), MAX_BUILDERS)
