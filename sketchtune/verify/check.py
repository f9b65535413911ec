"""Checking what one call of a kernel did to its arrays."""

import copy
import mmap
from collections.abc import Callable, Iterator

import numpy as np

from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.verify.reference import POISON, Expected, Reference, distance, is_poison

CHUNK = 1 << 16  # elements compared at a time: temporaries stay in the cache, and a huge array costs no more memory
BASELINE_BYTES = 1 << 27  # the most that is kept of an output; of a larger one, evenly spaced elements
DISPUTES = 64  # elements of one output that the reference is asked about, where two kernels differ


class Check:
    """The arrays to call a kernel on for one case, and the check of their contents afterwards."""

    def __init__(self, reference: Reference, arrays: list[Array], sizes: tuple[int, ...] = ()) -> None:
        self.reference, self.sizes = reference, sizes
        self._slack, self._expected = 1.0, reference.expected
        self.params = reference.func.params
        self.arrays = arrays
        roles = {role: [i for i, p in enumerate(self.params) if p.role == role] for role in ("input", "inplace")}
        self.restores = roles["inplace"]
        for position in self.restores:
            reference.initial[position] = self.arrays[position].copy()
        self._checksums = {position: _checksum(self.arrays[position]) for position in roles["input"]}
        self._baselines = {
            position: _Baseline(self.arrays[position])
            for position, expected in reference.expected.items()
            if expected.values.size < self.arrays[position].size and not reference.harsh
        }

    def with_slack(self, slack: float) -> "Check":
        """Return a check on the same arrays for kernels that hold an algorithm."""
        other = copy.copy(self)
        other._slack = slack
        other._expected = {position: self.reference.loosened(e, slack) for position, e in self._expected.items()}
        return other

    def poison(self) -> None:
        """Prepare for a call that will be checked: fill the outputs with poison, and `restore`."""
        for param, array in zip(self.params, self.arrays):
            if param.role == "output":
                array.reshape(-1).view(np.uint8).fill(POISON)
        self.restore()

    def restore(self) -> None:
        """Reset the arrays that the kernel updates in place, as every call needs."""
        for position in self.restores:
            self.arrays[position][...] = self.reference.initial[position]

    def mistake(self) -> str | None:
        for position, checksum in self._checksums.items():
            if _checksum(self.arrays[position]) != checksum:
                return f"the input {self.params[position].name} was changed"
        for position, expected in self._expected.items():
            if mistake := self._wrong_element(position, expected):
                return mistake
        for position, baseline in self._baselines.items():
            if mistake := self._settle(position, baseline):
                return mistake
        return None

    def _settle(self, position: int, baseline: "_Baseline") -> str | None:
        """Compare the elements outside the sample with an earlier kernel's. Where they differ, ask the reference."""
        actual = self.arrays[position].reshape(-1)
        disputed = baseline.disputes(actual, self._typical_tolerance(position), self.reference.rng)
        replace = not baseline.filled[0]
        if disputed.size:
            expected = self.reference.loosened(self.reference.at({position: disputed})[position], self._slack)
            if mistake := self._wrong_element(position, expected):
                return mistake
            # If the earlier kernel was the wrong one, it will now fail its check as a finalist.
            replace = replace or bool(_wrong(baseline.values[disputed // baseline.step], *expected[:2]).size)
        if replace:
            baseline.adopt(actual)
        return None

    def _typical_tolerance(self, position: int) -> Array | None:
        tolerances = self._expected[position].tolerances
        known = None if tolerances is None else tolerances[np.isfinite(tolerances)]
        return np.median(known) if known is not None and known.size else None

    def _wrong_element(self, position: int, expected: Expected) -> str | None:
        values, tolerances, positions = expected
        flat = self.arrays[position].reshape(-1)
        actual = flat if positions is None else flat[positions]

        def wrong_in(part: slice) -> Array:
            return _wrong(actual[part], values[part], None if tolerances is None else tolerances[part])

        for start, wrong in _in_chunks(actual.size, wrong_in):
            first, param = start + wrong[0], self.params[position]
            index = np.unravel_index(first if positions is None else positions[first], param.shape)
            found = "was not written" if is_poison(actual[first, None])[0] else f"is {actual[first]!s}"
            wanted = "must not be written" if is_poison(values[first, None])[0] else f"should be {values[first]!s}"
            within = "" if tolerances is None else f" within {tolerances[first]:.2g}"
            return f"{param.name}[{', '.join(map(str, index))}] {found}, but {wanted}{within}"
        return None


class _Baseline:
    """An output of the first kernel that passed. It is in shared memory, and so outlives the worker that ran it."""

    def __init__(self, output: Array) -> None:
        self.step = -(-output.nbytes // BASELINE_BYTES) | 1  # odd, so that it does not stay in a few columns
        self.values = _shared(-(-output.size // self.step), output.dtype)
        self.filled = _shared(1, np.dtype(bool))

    def disputes(self, actual: Array, tolerance: Array | None, rng: np.random.Generator) -> Array:
        """Sample the positions where `actual` differs from the baseline; with no baseline yet, those left unwritten."""
        step = self.step if self.filled[0] else 1
        actual = actual[::step]

        def suspects(part: slice) -> Array:
            if self.filled[0]:
                return _wrong(actual[part], self.values[part], tolerance)
            return np.flatnonzero(is_poison(actual[part]))

        found = [start + rng.choice(some, DISPUTES) for start, some in _in_chunks(actual.size, suspects)]
        return np.unique(rng.choice(np.concatenate(found), DISPUTES)) * step if found else np.empty(0, int)

    def adopt(self, actual: Array) -> None:
        self.values[...] = actual[:: self.step]
        self.filled[0] = True


def _wrong(actual: Array, values: Array, tolerances: Array | None) -> Array:
    """Return the positions at which `actual` is not within tolerance of `values`. NaN matches NaN."""
    if not dtypes.is_float(actual.dtype.name):
        # As bytes, since poison is a true bool too.
        differs = actual.view(f"u{actual.itemsize}") != values.view(f"u{actual.itemsize}")
        return np.flatnonzero(differs if tolerances is None else differs & (distance(actual, values) > tolerances))
    with np.errstate(all="ignore"):
        close = actual == values if tolerances is None else np.abs(actual - values) <= tolerances
    if close.all():
        return np.empty(0, int)
    close |= (actual == values) | (np.isnan(actual) & np.isnan(values))
    close |= tolerances is not None and np.isinf(tolerances)
    return np.flatnonzero(~close)


def _in_chunks(size: int, find: Callable[[slice], Array]) -> Iterator[tuple[int, Array]]:
    for start in range(0, size, CHUNK):
        if (found := find(slice(start, start + CHUNK))).size:
            yield start, found


def _checksum(array: Array) -> tuple[int, bytes]:
    """Sum an array's bytes, to notice a changed input without keeping a copy of it."""
    data = array.reshape(-1).view(np.uint8)
    words = data.size - data.size % 8
    return int(data[:words].view(np.uint64).sum()), data[words:].tobytes()


def _shared(size: int, dtype: np.dtype[np.generic]) -> Array:
    return np.frombuffer(mmap.mmap(-1, size * dtype.itemsize), dtype)
