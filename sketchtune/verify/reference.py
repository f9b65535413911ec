"""The right results for one set of inputs, from the unscheduled program in float64, and how far a kernel may be off."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.evaluator.magnitudes import Magnitudes, Number, magnitude_of
from sketchtune.language.func import PrimFunc
from sketchtune.verify.evaluate import evaluate_elements
from sketchtune.verify.native_reference import TIMEOUT, run_natively
from sketchtune.verify.rounding import Rounding, Values, epsilon

POISON = 0xFF  # in every byte: a NaN in each float type, and one that no operation produces

# Past these, the whole reference takes over a second or a few hundred megabytes, and a sample is computed instead.
WHOLE_STORES = 10**8
TERMS_PER_STORE = 100  # the evaluator hands a matrix product to BLAS, which is so much faster
WHOLE_ELEMENTS = 1 << 24
CHEAP_ELEMENTS = 1 << 22  # the most that may be computed whole at any effort, where a sample would save nothing
SAMPLE_STORES = 2 * 10**7  # on scattered elements it manages about 5e7 terms a second
SAMPLE_SIZES = (256, 16384)  # the least and the most elements of one output

JUMPS_COST = 3  # a program with discontinuities is evaluated six times, and any other twice
DEVIATIONS = 4  # standard deviations allowed, with each rounding at twice its greatest size: chance never gets so far
MOST_DRIFT = 0.25  # as a share of a value; a sum that loses more to rounding is of no use
# Magnitudes multiply along a chain of sums, until the tolerance means nothing. Past this share of a typical value it is
# scaled down, but stays this many times above the error of NumPy's own run in the program's types.
LOOSEST = 2**-8
ABOVE_NUMPY = 256
# On inputs that let rounding errors grow from stage to stage, NumPy's own run is off by more than this share of a
# typical value, or by so many of its type's last places, in one element of a hundred. No bound holds then.
FRAGILE, FRAGILE_ULPS = 2**-10, 64
# A result that should be whole may be off by this much after an algorithm: a wrong term still shows, being at least 1.
NEARLY_WHOLE = 0.25


class Tolerance(NamedTuple):
    """The user's tolerances, as in `numpy.allclose`. Both together replace the derived one; one alone adds to it."""

    rtol: float | None = None
    atol: float | None = None


class Expected(NamedTuple):
    """Elements of a written parameter, in row-major order. Those that the program never writes hold poison."""

    values: Array  # of the parameter's type
    tolerances: Array | None  # None if they must be equal; infinite where nothing can be said
    positions: Array | None  # None for all


class _Scale(NamedTuple):
    """How to tighten a parameter's tolerances, judged from the errors of NumPy's run in the program's own types."""

    factor: float  # by which the derived tolerances are multiplied
    typical: float  # the size of a value
    floor: float


class _Level(NamedTuple):
    """The size of a parameter's values, and of the errors of the run in the program's own types."""

    mean: float  # A median would be next to nothing in a signal that dies away.
    worst_error: float


class Reference:
    """The expected results of one call. `initial` holds each parameter's contents before it, with poison in outputs.

    `harsh` inputs may take a program beyond what rounding explains. The elements concerned are then not judged.
    """

    def __init__(
        self,
        func: PrimFunc,
        initial: list[Array],
        rounding: Rounding,
        tolerance: Tolerance,
        rng: np.random.Generator,
        effort: float,
        harsh: bool = False,
        timeout: float = TIMEOUT,
    ) -> None:
        self.harsh = harsh
        self._native = partial(run_natively, timeout=timeout)
        self.is_fragile = False  # whether NumPy's run in the program's own types disagrees with the reference
        self.jumps = rounding.jumps
        self._has_sums = rounding.has_sums
        self._has_recurrence = rounding.has_recurrence
        self._levels: dict[int, _Level] = {}
        self._scales: dict[int, _Scale] = {}
        self._eps = max((epsilon(b.dtype) for b in rounding.buffers if dtypes.is_float(b.dtype)), default=0)
        self.func = func
        self.initial = initial
        self.tolerance = tolerance
        self.rng = rng
        self._values = {
            position: rounding.buffers.get(func.buffers[position], Values())
            for position, param in enumerate(func.params)
            if param.role != "input"
        }
        elements = sum(math.prod(buffer.shape) for buffer in rounding.buffers)
        work = rounding.stores - rounding.product_terms + rounding.product_terms // TERMS_PER_STORE
        samples = None
        if any(values.jumps for values in self._values.values()):
            effort /= JUMPS_COST
        outputs = sum(initial[position].size for position in self._values)
        # The least sample of long sums, a grid and as many scattered elements, takes longer than all of them by BLAS.
        least = 2 * SAMPLE_SIZES[0] * rounding.stores / max(outputs, 1) * WHOLE_STORES / SAMPLE_STORES
        is_cheap = max(work, elements) <= min(least, CHEAP_ELEMENTS)
        if not is_cheap and (work > effort * WHOLE_STORES or elements > effort * WHOLE_ELEMENTS):
            size = int(np.clip(effort * SAMPLE_STORES * outputs / max(rounding.stores, 1), *SAMPLE_SIZES))
            samples = {position: _sample(initial[position].shape, size, rng) for position in self._values}
        self.expected = self.at(samples)

    def at(self, samples: Mapping[int, Array] | None) -> dict[int, Expected]:
        """Compute what to expect of each written parameter, by position: at the sampled elements, or at all."""
        names = {position: self.func.params[position].name for position in samples or self._values}
        by_name = {names[position]: elements for position, elements in samples.items()} if samples else None

        def run(arrays: list[Array], **options: Any) -> dict[int, Number]:
            results = evaluate_elements(
                self.func, as_arguments(self.func, arrays), by_name, native=self._native, **options
            )
            return {position: results[name] for position, name in names.items()}

        rounds = any(self._values[position].worst for position in names)
        jumps = any(self._values[position].jumps for position in names)
        error = min(max(sum(_shares(values)) for values in self._values.values()), 1)
        wide = run(self.initial, wide=True, magnitudes=Magnitudes(error, self.harsh) if rounds else None)
        plain = run(self.initial) if rounds or jumps else {}  # what one right kernel would give
        spreads = self._spreads(partial(run, wide=True), wide) if jumps else {}
        expected = {}
        with np.errstate(all="ignore"):
            for position, result in wide.items():
                values = np.ravel(result.value).astype(self.initial[position].dtype)
                tolerances = self._derived(position, result, values, np.ravel(plain[position].value)) if plain else None
                tolerances = self._with_users(tolerances, values)
                if self._values[position].jumps:
                    tolerances = 2 * spreads[position] + (0 if tolerances is None else tolerances)
                if tolerances is not None:
                    # A kernel must have the same infinity or NaN, unless the order of a sum's terms may decide that.
                    is_open = self.harsh | (self._has_sums & np.isfinite(np.ravel(result.value)))
                    beyond = np.where(is_open & ~is_poison(values), np.inf, 0)
                    tolerances = np.where(
                        np.isfinite(values), np.nan_to_num(tolerances, nan=np.inf, posinf=np.inf), beyond
                    )
                    tolerances = tolerances.astype(np.result_type(values, np.float32))
                expected[position] = Expected(values, tolerances, samples[position] if samples else None)
        return expected

    @property
    def is_exact(self) -> bool:
        return all(expected.tolerances is None for expected in self.expected.values())

    def loosened(self, expected: Expected, slack: float) -> Expected:
        """Return what to expect of an algorithm: `slack` times the derived tolerance, and the user's as it is."""
        values, tolerances, _ = expected
        if slack == 1 or not dtypes.is_float(values.dtype.name) or None not in self.tolerance:
            return expected
        sizes = np.where(np.isfinite(values), np.abs(values), 0).astype(np.result_type(values, np.float32))
        if tolerances is None:
            rounding = DEVIATIONS * self._eps * sizes.max(initial=0)
            return expected._replace(tolerances=np.where(np.isfinite(values), max(NEARLY_WHOLE, slack * rounding), 0))
        given = np.minimum((self.tolerance.atol or 0) + (self.tolerance.rtol or 0) * sizes, tolerances)
        return expected._replace(tolerances=slack * (tolerances - given) + given)

    def unknown_share(self) -> float:
        """Return the largest share of an output's written elements that cannot be checked, such as NaNs."""
        shares = [0.0]
        for values, tolerances, _ in self.expected.values():
            if dtypes.is_float(values.dtype.name) and (written := ~is_poison(values)).any():
                unknown = np.isnan(values) | (tolerances is not None and np.isinf(tolerances))
                shares.append(float(unknown[written].mean()))
        return max(shares)

    def _derived(self, position: int, wide: Number, values: Array, plain: Array) -> Array | None:
        """Bound the error that rounding explains. `values` are the float64 results cast to the parameter's type."""
        rounding, errors = self._values[position], distance(plain, values)
        if not dtypes.is_float(values.dtype.name) or not rounding.worst:
            return errors if rounding.jumps else None
        sizes, (scatter, drift) = np.abs(values, dtype=np.float64), _shares(rounding)
        tolerances: Array = (
            scatter * np.ravel(magnitude_of(wide))
            + drift * sizes
            + float(dtypes.finfo(values.dtype.name).smallest_normal)
        )
        if self._has_recurrence and not self.harsh:
            tolerances = np.fmin(tolerances, self._ceiling(position, errors, sizes, scatter + drift))
        if position not in self._scales and (usable := np.isfinite(errors + tolerances) & (sizes > 0)).any():
            self._scales[position] = self._scale(errors[usable], tolerances[usable], sizes[usable], rounding.jumps)
        if not self.harsh and position in self._scales:
            factor, typical, floor = self._scales[position]
            # A value beside a tie may be cast to either neighbouring half float, even if NumPy met no such value.
            least = np.maximum(np.minimum(tolerances, scatter * np.maximum(sizes, typical)), drift * sizes)
            tolerances = np.maximum(np.maximum(tolerances * factor, least), floor)
        # Where the narrow types overflow on the way, a right kernel may give anything.
        return np.where(np.isfinite(plain), tolerances + errors * rounding.jumps, np.inf)

    def _ceiling(self, position: int, errors: Array, sizes: Array, share: float) -> Array | float:
        """Bound a recurrence's tolerances by the `errors` of the run in its own types, or return inf if it is unstable.

        Magnitudes cannot tell that feedback damps an error: those of `m += 0.1 * (x - m)` grow by a tenth each step.
        `share` is the part of a value that rounding may take if nothing cancels.
        """
        if not (finite := np.isfinite(errors)).any():
            return math.inf
        least = float(dtypes.finfo(self.initial[position].dtype.name).smallest_normal)
        found = _Level(max(float(sizes[finite].mean()), least), float(errors[finite].max()))
        # A few disputed elements are judged by the first sample too, since their own errors may be small by luck.
        mean, worst = self._levels.setdefault(position, found)
        worst, most = max(worst, found.worst_error), MOST_DRIFT * mean
        if DEVIATIONS**2 * worst > most:
            return math.inf
        return np.maximum(max(LOOSEST, share) * np.maximum(sizes, mean), min(ABOVE_NUMPY * worst, most))

    def _scale(self, errors: Array, tolerances: Array, sizes: Array, jumps: bool) -> _Scale:
        typical, worst = float(np.median(sizes)), float(np.max(errors / tolerances))
        has_grown = float(np.quantile(errors / np.maximum(sizes, typical), 0.99)) > max(
            FRAGILE, FRAGILE_ULPS * self._eps
        )
        is_fragile = not jumps and (worst > 1 or (has_grown and not self.harsh))
        self.is_fragile |= is_fragile
        factor = min(1, max(LOOSEST * typical / np.median(tolerances), ABOVE_NUMPY * worst))
        return _Scale(factor, typical, DEVIATIONS**2 * float(errors.max()) * is_fragile)

    def _spreads(self, run: Callable[[list[Array]], dict[int, Number]], wide: dict[int, Number]) -> dict[int, Array]:
        """How far each element moves when the inputs are nudged back and forth by much more than rounding could.

        An element that lies next to a step, as between two nearly equal maxima, crosses it in one of the directions.
        """
        spreads = {position: np.zeros(result.value.size) for position, result in wide.items()}
        movable = [p.role != "output" and dtypes.is_float(p.dtype) for p in self.func.params]
        for seed in self.rng.integers(1 << 32, size=2):
            for direction in (1, -1):
                rng = np.random.default_rng(seed)
                nudged = [_nudged(a, direction, rng) if moves else a for a, moves in zip(self.initial, movable)]
                for position, result in run(nudged).items():
                    spreads[position] = np.fmax(spreads[position], distance(result.value, wide[position].value))
        return spreads

    def _with_users(self, derived: Array | None, values: Array) -> Array | None:
        rtol, atol = self.tolerance
        if not dtypes.is_float(values.dtype.name) or (rtol is None and atol is None):
            return derived
        given: Array = (atol or 0) + (rtol or 0) * np.abs(values, dtype=np.float64)
        return given if derived is None or (rtol is not None and atol is not None) else given + derived


def as_arguments(func: PrimFunc, arrays: list[Array]) -> list[object]:
    return [array.item() if buffer.scalar else array for buffer, array in zip(func.buffers, arrays)]


def poisoned(like: Array) -> Array:
    """Make a read-only array of poison with the shape and type of `like`, which takes no memory."""
    return np.broadcast_to(np.full(like.itemsize, POISON, np.uint8).view(like.dtype)[0, ...], like.shape)


def is_poison(values: Array) -> Array:
    bits = values.view(f"i{values.itemsize}")
    return np.asarray(bits == -1)


def distance(a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(np.subtract(np.ravel(a), np.ravel(b), dtype=np.float64)))


def _shares(rounding: Values) -> tuple[float, float]:
    """The errors to allow, as shares of a magnitude and of a value.

    Roundings mostly cancel. In a long sum of like terms they do not, but then the value is as large as its magnitude.
    """
    scatter = min(rounding.worst, DEVIATIONS * math.sqrt(rounding.variance))
    return scatter, min(rounding.worst - scatter, MOST_DRIFT)


def _nudged(array: Array, direction: int, rng: np.random.Generator) -> Array:
    step = direction * math.sqrt(epsilon(array.dtype.name)) / 2
    return np.asarray(array * (1 + step * (2 * rng.random(array.shape, np.float32) - 1).astype(array.dtype)))


def _sample(shape: tuple[int, ...], size: int, rng: np.random.Generator) -> Array:
    """Choose row-major positions: a random grid of about `size` elements with the corners, and some scattered ones.

    Elements of a grid share the work behind them. As many scattered ones would need every row of a softmax.
    """
    if math.prod(shape) <= size:
        return np.arange(math.prod(shape))
    lines, room = {}, float(size)
    for done, axis in enumerate(np.argsort(shape)):
        inner = rng.integers(shape[axis], size=round(room ** (1 / (len(shape) - done))))
        lines[axis] = np.union1d([0, shape[axis] - 1], inner[2:])
        room /= lines[axis].size
    grid = np.ravel_multi_index(np.ix_(*(lines[axis] for axis in range(len(shape)))), shape)
    return np.union1d(grid, rng.integers(math.prod(shape), size=SAMPLE_SIZES[0]))
