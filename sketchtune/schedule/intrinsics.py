"""Tensor intrinsics: what a piece of a program computes, and another way to compute it.

The implementation of a built-in one is its description again, with an annotation that tells a builder to put an
instruction there. So the tree keeps its serial meaning for the evaluator, the analyses and the cost model.

A trace holds the scripts of each user's intrinsic that it uses, so it replays in a process that has registered
nothing. A trace may come from anywhere, so those scripts get the same checks as a new registration.
"""

from __future__ import annotations

from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.analysis import matching
from sketchtune.analysis.access import accesses, writes
from sketchtune.analysis.bounds import may_overrun
from sketchtune.analysis.products import pattern_of
from sketchtune.analysis.runnable import require_runnable
from sketchtune.errors import Error, ScheduleError
from sketchtune.forks import cached_property
from sketchtune.ir import dtypes, limits
from sketchtune.ir.annotations import INSTRUCTION
from sketchtune.ir.evaluator import run_in_place
from sketchtune.ir.expr import Buffer, Region
from sketchtune.ir.flatten import flatten
from sketchtune.ir.instructions import INSTRUCTIONS, Instruction, Pattern
from sketchtune.ir.sizes import has_extern, require_bounded
from sketchtune.ir.stmt import For, definitions, step_count
from sketchtune.language.func import PrimFunc, parse

# The most statements run, and elements in a buffer. A GPU's largest float instruction, 64x256x16, is half of this.
MAX_SIZE = 1 << 19
# By item size, how far an implementation may differ from its description, as a share of the largest result.
TOLERANCE = {2: 2e-2, 4: 1e-5, 8: 1e-12}

_REGISTRY: dict[str, TensorIntrin] = {}


@dataclass(frozen=True)
class TensorIntrin:
    """`tensorize` finds the loops of `desc` in a program, and puts those of `impl` in their place."""

    name: str
    desc: PrimFunc = field(repr=False)
    impl: PrimFunc = field(repr=False)
    requires: tuple[str, ...] = ()

    @cached_property
    def pattern(self) -> Pattern | None:
        """The sum of products that this intrinsic computes, or None if the default rules cannot use it."""
        return None if has_extern(self.impl.root.body) else pattern_of(self.desc)

    @staticmethod
    def register(
        name: str, desc: PrimFunc, impl: PrimFunc, override: bool = False, *, requires: str | Sequence[str] = ()
    ) -> None:
        """Check an intrinsic and give it a name. It is built only for targets with all the features it `requires`."""
        if not (isinstance(desc, PrimFunc) and isinstance(impl, PrimFunc)):
            raise Error("an intrinsic's description and implementation are PrimFuncs; use @T.prim_func or parse")
        features = tuple(requires) if isinstance(requires, list | tuple) else (requires,)
        intrinsic = _checked(*_words(name, desc.script(), impl.script(), *features))
        if name in INSTRUCTIONS:
            raise Error(f"{name!r} is a built-in intrinsic, which records refer to by name; choose another name")
        if not override and _REGISTRY.get(name, intrinsic) != intrinsic:
            raise Error(f"another intrinsic is registered as {name!r}; choose another name, or pass override=True")
        _REGISTRY[name] = intrinsic

    @staticmethod
    def get(name: str, allow_missing: bool = False) -> TensorIntrin | None:
        return None if allow_missing and name not in (*_REGISTRY, *INSTRUCTIONS) else registered(name)


def registered(name: object) -> TensorIntrin:
    if not isinstance(name, str) or name not in (*_REGISTRY, *INSTRUCTIONS):
        names = ", ".join((*_REGISTRY, *INSTRUCTIONS))
        raise ScheduleError(f"no tensor intrinsic is named {name!r}; add it with TensorIntrin.register, or use {names}")
    return _REGISTRY.get(name) or _built_in(name)


def patterns_for(features: AbstractSet[str]) -> dict[str, Pattern]:
    """The intrinsics that compute a product, and need no more than these features."""
    entries: dict[str, Instruction | TensorIntrin] = {**INSTRUCTIONS, **_REGISTRY}
    return {name: each.pattern for name, each in entries.items() if each.pattern and features >= set(each.requires)}


def instruction_operands(loop: For, features: AbstractSet[str]) -> list[Region]:
    """The regions A, B and C of a loop that is annotated as an instruction, before buffers are shrunk or flattened.

    A script may annotate anything, so this checks that the loop is what the instruction computes.
    """
    name = loop.attrs[INSTRUCTION]
    claim = f"loop {loop.var.name} is annotated as the instruction {name!r}"
    if not isinstance(name, str) or name not in INSTRUCTIONS:
        raise Error(f"{claim}, which is unknown; the known ones are {', '.join(INSTRUCTIONS)}")
    if missing := [feature for feature in INSTRUCTIONS[name].requires if feature not in features]:
        raise Error(f"{claim}, which needs the feature {missing[0]}; choose another instruction or target")
    try:
        return matching.regions((loop,), _built_in(name).desc)
    except matching.Mismatch as mismatch:
        raise Error(f"{claim}, but {mismatch}; remove the annotation, or let tensorize make it") from None


@cache
def _built_in(name: str) -> TensorIntrin:
    pattern, requires = INSTRUCTIONS[name]
    return TensorIntrin(name, _loops(pattern, {}), _loops(pattern, {INSTRUCTION: name}), requires)


def _loops(pattern: Pattern, annotations: dict[str, str]) -> PrimFunc:
    lines, elements = ["def instruction(a: T.handle, b: T.handle, c: T.handle):"], []
    for name, (dtype, axes, scope) in zip("ABC", pattern.operands):
        lines.append(f"    {name} = T.match_buffer({name.lower()}, {[*map(pattern.size, axes)]}, {dtype!r}, {scope=})")
        elements.append(f"{name}[{', '.join(letter if pattern.size(letter) > 1 else '0' for letter in axes)}]")
    indent = "    "
    for letter in (letter for letter, size in pattern.sizes.items() if size > 1):
        lines.append(f"{indent}for {letter} in T.serial({pattern.size(letter)}, {annotations=}):")
        indent, annotations = indent + "    ", {}
    (a, b, c), wide = elements, pattern.c.dtype
    return parse("\n".join([*lines, f"{indent}{c} = {c} + T.Cast({wide!r}, {a}) * T.Cast({wide!r}, {b})"]))


def definition_of(intrinsic: TensorIntrin) -> dict[str, Any]:
    return {"desc": intrinsic.desc.script(), "impl": intrinsic.impl.script(), "requires": list(intrinsic.requires)}


def users_definitions() -> dict[str, dict[str, Any]]:
    return {name: definition_of(intrinsic) for name, intrinsic in _REGISTRY.items()}


def from_definition(name: object, data: object) -> TensorIntrin:
    match data:
        case {"desc": desc, "impl": impl, "requires": [*features]}:
            try:
                return _checked(*_words(name, desc, impl, *features))
            except Error as error:
                raise ScheduleError(f"the trace holds an intrinsic that cannot be used: {error}") from None
    raise ScheduleError(f"the definition of intrinsic {name!r} is damaged; leave it out to use the registered one")


def _words(*words: object) -> list[str]:
    for word in words:
        if not (isinstance(word, str) and word):
            raise Error(f"an intrinsic's name and each feature that it requires is a non-empty string, not {word!r}")
    return list(map(str, words))


@lru_cache(maxsize=64)  # Each replay of a trace asks again.
def _checked(name: str, desc: str, impl: str, *requires: str) -> TensorIntrin:
    intrinsic = TensorIntrin(name, parse(desc), parse(impl), requires)
    try:
        _check_side(intrinsic.desc, "the description")
        _check_side(intrinsic.impl, "the implementation")
        _check_operands(intrinsic.desc, intrinsic.impl)
        if not has_extern(intrinsic.impl.root.body):
            _check_results(intrinsic.desc, intrinsic.impl)
    except Error as error:
        raise Error(f"intrinsic {name!r}: {error}") from None
    return intrinsic


def _check_side(func: PrimFunc, side: str) -> None:
    require_bounded(func)
    allocs = [buffer for each in (func.root, *definitions(func.root.body)) for buffer in each.allocs]
    size = max([step_count(func.root.body), *(prod(buffer.shape) for buffer in (*func.buffers, *allocs))])
    limits.require(size, MAX_SIZE, f"the size of {side}", "describe a smaller tile")
    for buffer in func.buffers:
        if buffer.scalar:
            raise Error(f"{side} takes the scalar {buffer.name}; make it a buffer of shape ()")
    if stray := may_overrun(func):
        raise Error(f"{side} may leave {stray.name}, of shape {stray.shape}; correct the index, or bound it with T.min")


def _check_operands(desc: PrimFunc, impl: PrimFunc) -> None:
    plain = flatten(desc.root.body)
    if desc.root.allocs or definitions(plain):
        raise Error("the description has buffers of its own; write it with loads and stores of its parameters alone")
    if len(desc.buffers) != len(impl.buffers):
        raise Error(f"the description has {len(desc.buffers)} parameters, but the implementation {len(impl.buffers)}")
    used = {access.buffer for access in accesses(plain)}
    for described, given in zip(desc.buffers, impl.buffers):
        if described not in used:
            raise Error(f"the description does not use {described.name}, so nothing can be matched to it; leave it out")
        if (described.shape, described.dtype) != (given.shape, given.dtype):
            raise Error(
                f"{described.name} is {described.dtype} {described.shape} in the description, but {given.dtype} "
                f"{given.shape} in the implementation; give both the same parameters"
            )
        if given in writes(impl.root) and described not in writes(desc.root) and not has_extern(impl.root.body):
            raise Error(f"the implementation writes {given.name}, which the description only reads")


def _check_results(desc: PrimFunc, impl: PrimFunc) -> None:
    """Compare an implementation with its description on random inputs. That finds a wrong index or a forgotten term."""
    rng = np.random.default_rng(0)
    for signed in (True, True, False):  # the last for functions such as sqrt, which would else give mostly NaN
        given = [_sample(buffer, rng, signed) for buffer in desc.buffers]
        expected, actual = ([array.copy() for array in given] for _ in range(2))
        for func, arrays in ((desc, expected), (impl, actual)):
            require_runnable(func)
            run_in_place(func, dict(zip(func.buffers, arrays)))
        for buffer, want, got in zip(desc.buffers, expected, actual):
            if len(wrong := np.argwhere(_differ(want, got, buffer.dtype))):
                at = tuple(wrong[0].tolist())
                raise Error(
                    f"on test inputs the implementation gives {got[at]} for {buffer.name}{list(at)}, but the "
                    f"description {want[at]}; they must compute the same"
                )


def _sample(buffer: Buffer, rng: np.random.Generator, signed: bool) -> NDArray[Any]:
    """Draw test data that sum alike in any order: any integers, since they wrap, or small multiples of 0.25."""
    if dtypes.is_float(buffer.dtype):
        values = rng.integers(1, 9, buffer.shape) * rng.choice([0.25, -0.25 if signed else 0.25], buffer.shape)
        return np.array(values).astype(dtypes.numpy(buffer.dtype))
    lo, hi = dtypes.limits(buffer.dtype)
    return np.array(rng.integers(lo, hi, buffer.shape, np.dtype(buffer.dtype), endpoint=True))


def _differ(want: NDArray[Any], got: NDArray[Any], dtype: str) -> Any:
    if not dtypes.is_float(dtype):
        return want != got
    wide = want.astype(np.float64)
    slack = TOLERANCE[want.itemsize] * np.abs(wide[np.isfinite(wide)]).max(initial=0)
    return ~np.isclose(got.astype(np.float64), wide, rtol=0, atol=slack, equal_nan=True)
