"""A trace: the primitives that made a schedule, with their decisions. It prints as Python and is stored as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Protocol

from sketchtune.errors import ScheduleError
from sketchtune.forks import cached_property
from sketchtune.ir.index import Index
from sketchtune.language.value import Value
from sketchtune.schedule.index_map import Computed, IndexMap, Sampled
from sketchtune.schedule.sampling import Choices


@dataclass(frozen=True, slots=True, eq=False)
class RV:
    """What a primitive returned: a random variable, in TVM's words, since it may differ from replay to replay."""

    value: Any = field(repr=False)


class BlockRV(RV):
    """A block. Its value is the block's identity."""


class LoopRV(RV):
    """A loop or a compute location. Its value is the loop's variable, or `INLINE` or `ROOT`."""


class ExprRV(RV, Value):
    """A sampled number. Arithmetic on it gives an expression, which a replay works out from its own draws."""

    depth = size = 1
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]

    @cached_property
    def expr(self) -> Index:
        return Sampled(self).index

    def __bool__(self) -> bool:
        return True


_PREFIXES: dict[type[RV], str] = {BlockRV: "b", LoopRV: "l", ExprRV: "v"}


class Kind(str):
    """A primitive's name as TVM spells it, such as "SamplePerfectTile"."""

    @property
    def name(self) -> str:
        return str(self)


@dataclass(frozen=True, slots=True)
class Instruction:
    name: str
    args: Mapping[str, Any]  # by parameter name; a `*loops` parameter holds a list
    result: RV | list[RV] | None
    decision: Any = None
    choices: Choices | None = field(default=None, compare=False)

    @property
    def kind(self) -> Kind:
        return Kind(self.name.title().replace("_", ""))

    @property
    def outputs(self) -> list[RV]:
        return self.result if isinstance(self.result, list) else [self.result] if self.result else []


class Replayer(Protocol):
    """What a trace needs of the `Schedule` that it is replayed on."""

    def run(self, name: str, args: Mapping[str, Any], decision: Any) -> Instruction: ...

    def atomically(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    instructions: tuple[Instruction, ...] = ()

    @property
    def insts(self) -> tuple[Instruction, ...]:
        """TVM's name for `instructions`."""
        return self.instructions

    @property
    def sites(self) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.decision is not None]

    @property
    def decisions(self) -> list[Any]:
        return [site.decision for site in self.sites]

    def undecided(self) -> Trace:
        """Return this trace with the decision of every sampling site removed."""
        return Trace(tuple(replace(i, decision=None) if i.decision is not None else i for i in self.instructions))

    def get_decision(self, inst: Instruction) -> Any:
        return inst.decision

    def with_decision(self, inst: Instruction, decision: Any, remove_postproc: bool = False) -> Trace:
        """Return this trace with another decision at one of its sampling sites."""
        if not inst.name.startswith("sample_") or inst not in self.instructions:
            raise ScheduleError(f"this {inst.name} is no sampling site of the trace; choose one of trace.sites")
        return Trace(tuple(replace(i, decision=decision) if i == inst else i for i in self._steps(remove_postproc)))

    def apply_to_schedule(self, sch: Replayer, remove_postproc: bool = False) -> None:
        """Run the primitives on `sch`. If one is refused, `sch` stays as it was."""
        with sch.atomically():
            replay(self._steps(remove_postproc), sch, {})

    def _steps(self, remove_postproc: bool) -> Iterable[Instruction]:
        return takewhile(lambda i: not (remove_postproc and i.name == "enter_postproc"), self.instructions)

    def as_json(self) -> list[Any]:
        """A list of `[primitive, arguments, result, decision]`; `{"rv": name}` refers to an earlier result."""
        names = self._names()

        def encode(value: Any) -> Any:
            if isinstance(value, IndexMap):
                return {"computed" if isinstance(value, Computed) else "index_map": value.as_json(names.__getitem__)}
            if isinstance(value, RV):
                return {"rv": names[value]}
            return {"dict": value} if isinstance(value, dict) else value

        return [
            [i.name, {k: map_leaves(encode, v) for k, v in i.args.items()}, map_leaves(names.get, i.result), i.decision]
            for i in self.instructions
        ]

    @staticmethod
    def from_text(text: str) -> Trace:
        """From JSON as text, which is decoded only if need be: a search just stores and sends most traces."""
        return _TextTrace(text)

    @staticmethod
    def from_json(data: list[Any]) -> Trace:
        results: dict[str, Any] = {}
        decoders: dict[str, Any] = {"rv": results.__getitem__, "dict": dict}
        maps = {"index_map": IndexMap, "computed": Computed}
        classes = {prefix: cls for cls, prefix in _PREFIXES.items()}

        def decode(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            ((tag, content),) = value.items()
            if tag in maps:
                return maps[tag].from_json(content, lambda name: results[name].expr)
            return decoders[tag](content)

        def declare(name: str | None) -> RV | None:
            return results.setdefault(name, classes[name[0]](None)) if name else None

        instructions = []
        try:
            for name, args, result, decision in data:
                if not all(word.isidentifier() for word in (name, *args)):
                    raise ValueError(f"{name!r} is no primitive, or has no such parameters")
                args = {key: map_leaves(decode, value) for key, value in args.items()}
                instructions.append(Instruction(name, args, map_leaves(declare, result), decision))
        except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError, RecursionError) as error:
            raise ScheduleError(
                f"instruction {len(instructions)} of the trace is damaged ({error!r}); pass what as_json() returned"
            ) from None
        return Trace(tuple(instructions))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self.as_json() == other.as_json()

    def __reduce__(self) -> tuple[Callable[[list[Any]], Trace], tuple[list[Any]]]:
        return Trace.from_json, (self.as_json(),)

    def __str__(self) -> str:
        """Python statements that repeat the trace on a schedule called `sch`."""
        names = self._names()

        def show(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(show, value))}]"
            if isinstance(value, IndexMap):
                return value.spelt(names.__getitem__)
            return names[value] if isinstance(value, RV) else repr(value)

        lines = []
        for i in self.instructions:
            args = [", ".join(map(show, v)) if k == "loops" else f"{k}={show(v)}" for k, v in i.args.items()]
            args += [] if i.decision is None else [f"decision={i.decision!r}"]
            comma = "," if isinstance(i.result, list) and len(i.result) == 1 else ""
            results = ", ".join(map(show, i.outputs)) + comma
            lines.append(f"{results + ' = ' if results else ''}sch.{i.name}({', '.join(args)})")
        return "\n".join(lines)

    __repr__ = __str__

    def show(self) -> None:
        print(self)

    def _names(self) -> dict[RV, str]:
        outputs = [output for instruction in self.instructions for output in instruction.outputs]
        return {output: f"{_PREFIXES[type(output)]}{number}" for number, output in enumerate(outputs)}


class _TextTrace(Trace):
    _text: str

    def __init__(self, text: str) -> None:
        object.__setattr__(self, "_text", text)

    @cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        return Trace.from_json(self.as_json()).instructions

    def as_json(self) -> list[Any]:
        return list(json.loads(self._text))


def replay(instructions: Iterable[Instruction], sch: Replayer, results: dict[RV, RV]) -> None:
    """Run a part of a trace on `sch`. `results` maps the trace's handles to those of `sch`, and is extended."""

    def translate(value: Any) -> Any:
        if isinstance(value, RV) and value not in results:
            raise ScheduleError("the trace uses a loop or block that this replay did not make; is it this program's?")
        if isinstance(value, IndexMap):
            return value.with_numbers(lambda handle: translate(handle).expr)
        return results[value] if isinstance(value, RV) else value

    for instruction in instructions:
        args = {name: map_leaves(translate, value) for name, value in instruction.args.items()}
        results.update(zip(instruction.outputs, sch.run(instruction.name, args, instruction.decision).outputs))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    return [map_leaves(function, item) for item in value] if isinstance(value, list | tuple) else function(value)
