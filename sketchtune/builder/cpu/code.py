"""A writer of one LLVM function as text, line by line.

An instruction without effects goes to the outermost scope that has its operands, and is written there only once. That
is all the hoisting and sharing that kernels need, so LLVM's own passes for it, which are slow, need not run. It leaves
the code for an edge only on its way out of a loop, or the interior would pay for it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any

from sketchtune.ir import dtypes

Number = bool | int | float

_TYPES = {"bool": "i1", "half": "half", "float32": "float", "float64": "double", "ptr": "ptr"}
# Half floats are held as their bits. For its own types, LLVM calls the C runtime where a processor lacks instructions.
_TYPES |= {dtype: f"i{dtypes.bits(dtype)}" for dtype in (*dtypes.INTEGERS, "index", *dtypes.HALVES)}
_TYPES |= {f"bits{n}": f"i{n}" for n in range(1, 65)}  # a mask of n lanes, as one integer


@cache
def type_of(dtype: str, lanes: int = 1) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


@cache
def suffix(dtype: str, lanes: int = 1) -> str:
    """How the name of an intrinsic spells a type."""
    element = {"ptr": "p0", "float32": "f32", "float64": "f64"}.get(dtype, _TYPES[dtype])
    return element if lanes == 1 else f"v{lanes}{element}"


class Value:
    """An operand of an instruction. It prints as its type and its name."""

    __slots__ = ("depth", "dtype", "known", "lanes", "name", "type")

    def __init__(self, name: str, dtype: str, lanes: int = 1, depth: int = 0, known: Number | None = None) -> None:
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.type = type_of(dtype, lanes)
        self.depth = depth  # the nesting depth of the scope that defines it
        self.known = known  # its value, if it is a constant that is the same in all lanes

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(number: Number, dtype: str, lanes: int = 1) -> Value:
    text = _spell(number, dtype)
    return Value(text if lanes == 1 else f"splat ({_TYPES[dtype]} {text})", dtype, lanes, 0, number)


def constants(numbers: Sequence[Number], dtype: str) -> Value:
    """A vector with one of the numbers in each lane."""
    if len(set(numbers)) == 1:
        return constant(numbers[0], dtype, len(numbers))
    return Value(f"<{', '.join(f'{_TYPES[dtype]} {_spell(n, dtype)}' for n in numbers)}>", dtype, len(numbers))


def _spell(number: Number, dtype: str) -> str:
    if dtype == "bool":
        return "true" if number else "false"
    if dtype == "bfloat16":
        return str(int.from_bytes(struct.pack(">f", number)[:2], signed=True))
    if dtype == "float16":
        return str(int.from_bytes(struct.pack(">e", number), signed=True))
    if dtypes.is_float(dtype):
        exact = struct.unpack("f", struct.pack("f", number))[0] if dtype == "float32" else number
        return "0x" + struct.pack(">d", exact).hex()
    half = 1 << (int(_TYPES[dtype][1:]) - 1)
    return str((int(number) + half) % (2 * half) - half)


@dataclass(slots=True)
class Scope:
    """The body of a function, a loop or a branch. It joins its parent's lines when it is complete."""

    lines: list[str] = field(default_factory=list)
    seen: dict[object, Value] = field(default_factory=dict)  # the instructions emitted here, for reuse
    memo: dict[object, Any] = field(default_factory=dict)  # anything else that stays valid until the scope ends
    is_seldom: bool = False  # whether it is a branch that most runs of its parent do not take


class Code:
    def __init__(self, declarations: dict[str, None], converts_float16: bool, has_avx512: bool) -> None:
        self.has_avx512 = has_avx512
        self.converts_float16 = converts_float16  # whether the processor has instructions to convert float16
        self.declarations = declarations  # shared by all functions of the module, in order
        self.scopes = [Scope()]
        self.prologue: list[str] = []
        self._numbers = count()

    def text(self, signature: str, result: Value | None = None) -> str:
        body = "\n  ".join([*self.prologue, *self.scopes[0].lines])
        return f"define {signature} #0 {{\n  {body}\n  ret {result or 'void'}\n}}"

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def pure(self, dtype: str, lanes: int, text: str, *operands: Value) -> Value:
        """Emit an instruction that reads no memory and cannot trap, in the outermost scope that has its operands."""
        depth, scopes = max([operand.depth for operand in operands]), self.scopes
        while depth + 1 < len(scopes) and scopes[depth + 1].is_seldom and (text, dtype) not in scopes[depth].seen:
            depth += 1
        return self._once(depth, text, dtype, lanes, text)

    def here(self, dtype: str, lanes: int, text: str, epoch: int = 0) -> Value:
        """Emit an instruction in the current scope. An equal one with the same `epoch` is reused."""
        return self._once(len(self.scopes) - 1, (text, epoch), dtype, lanes, text)

    def on_entry(self, dtype: str, text: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.prologue.append(f"{name} = {text}")
        return Value(name, dtype)

    def _once(self, depth: int, key: object, dtype: str, lanes: int, text: str) -> Value:
        scope = self.scopes[depth]
        # The text does not tell int32 from uint32, which later instructions treat differently.
        if (value := scope.seen.get((key, dtype))) is None:
            value = scope.seen[key, dtype] = Value(f"%v{next(self._numbers)}", dtype, lanes, depth)
            scope.lines.append(f"{value.name} = {text}")
        return value

    def binary(self, instruction: str, a: Value, b: Value) -> Value:
        dtype = "bool" if instruction.startswith(("icmp", "fcmp")) else a.dtype
        a, b = self.same_lanes(a, b)
        return self.pure(dtype, a.lanes, f"{instruction} {a}, {b.name}", a, b)

    def convert(self, instruction: str, value: Value, dtype: str) -> Value:
        return self.pure(dtype, value.lanes, f"{instruction} {value} to {type_of(dtype, value.lanes)}", value)

    def bitcast(self, value: Value, dtype: str, lanes: int) -> Value:
        return self.pure(dtype, lanes, f"bitcast {value} to {type_of(dtype, lanes)}", value)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        if condition.known is not None:
            return a if condition.known else b
        _, a, b = self.same_lanes(condition, a, b)
        return self.pure(a.dtype, a.lanes, f"select {condition}, {a}, {b}", condition, a, b)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Emit a call of an LLVM intrinsic whose result and arguments are all of one type."""
        first, *_ = args = self.same_lanes(*args)
        call = self.call(first.type, f"llvm.{name}.{suffix(first.dtype, first.lanes)}", *args)
        return self.pure(first.dtype, first.lanes, call, *args)

    def call(self, result: str, name: str, *args: Value) -> str:
        """Return the text of a call, and add the callee to the module's declarations."""
        self.declarations[f"declare {result} @{name}({', '.join([arg.type for arg in args])})"] = None
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def same_lanes(self, *values: Value) -> tuple[Value, ...]:
        widths = {value.lanes for value in values}
        return values if len(widths) == 1 else tuple([self.broadcast(value, max(widths)) for value in values])

    def freeze(self, value: Value) -> Value:
        """Emit `freeze`, after which LLVM knows nothing about a value but that it is defined."""
        return self.pure(value.dtype, value.lanes, f"freeze {value}", value)

    def broadcast(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.known is not None:
            return constant(value.known, value.dtype, lanes)
        vector = type_of(value.dtype, lanes)
        first = self.pure(value.dtype, lanes, f"insertelement {vector} poison, {value}, i32 0", value)
        spread = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(value.dtype, lanes, spread, first)

    def shuffle(self, vector: Value, picks: Sequence[int], second: Value | None = None) -> Value:
        """Select the lanes at `picks`, which count on into `second`. A negative pick leaves its lane undefined."""
        if vector.lanes == 1:
            return self.broadcast(vector, len(picks))
        if len(picks) == 1:
            return self.pure(vector.dtype, 1, f"extractelement {vector}, i32 {picks[0]}", vector)
        if list(picks) == list(range(vector.lanes)):
            return vector
        second = second or Value("poison", vector.dtype, vector.lanes)
        order = ", ".join([f"i32 {pick}" if pick >= 0 else "i32 poison" for pick in picks])
        text = f"shufflevector {vector}, {second}, <{len(picks)} x i32> <{order}>"
        return self.pure(vector.dtype, len(picks), text, vector, second)

    def concatenate(self, parts: Sequence[Value]) -> Value:
        lanes = sum(part.lanes for part in parts)
        if len(parts) == 1:
            return parts[0]
        whole, at = Value("poison", parts[0].dtype, lanes), 0
        for part in parts:
            if part.lanes == 1:
                whole = self.pure(whole.dtype, lanes, f"insertelement {whole}, {part}, i32 {at}", whole, part)
            else:
                wide = self.shuffle(part, [lane if lane < part.lanes else -1 for lane in range(lanes)])
                picks = [lane + lanes - at if at <= lane < at + part.lanes else lane for lane in range(lanes)]
                whole = self.shuffle(whole, picks, wide)
            at += part.lanes
        return whole

    @contextmanager
    def nested(self, is_seldom: bool = False) -> Iterator[list[str]]:
        """Write to a new scope, whose lines are for the caller to place."""
        self.scopes.append(Scope(is_seldom=is_seldom))
        yield self.scopes[-1].lines
        self.scopes.pop()

    def branch(self, condition: Value, then: list[str], otherwise: list[str], *, is_rare: bool = False) -> None:
        n, weights = next(self._numbers), ', !prof !{!"branch_weights", i32 1, i32 1000000}' * is_rare
        self.scopes[-1].lines += [
            *(f"br {condition}, label %then{n}, label %else{n}{weights}", f"then{n}:", *then, f"br label %join{n}"),
            *(f"else{n}:", *otherwise, f"br label %join{n}", f"join{n}:"),
        ]

    def leave_unless(self, condition: Value, counter: Value) -> None:
        """End the loop with this counter unless a condition holds. The loop's body must be the current scope."""
        n, loop = next(self._numbers), counter.name.removeprefix("%i")
        self.scopes[-1].lines += [f"br {condition}, label %stay{n}, label %exit{loop}", f"stay{n}:"]

    @contextmanager
    def loop(self, start: Value, end: Value) -> Iterator[Value]:
        """Write the body of a loop over `range(start, end)`, given its counter."""
        n = next(self._numbers)
        runs = self.binary("icmp slt", start, end) if start.known is None or end.known is None else None
        with self.nested() as body:
            yield Value(f"%i{n}", "index", 1, len(self.scopes) - 1)
        self.scopes[-1].lines += [
            f"br {runs}, label %enter{n}, label %exit{n}" if runs else f"br label %enter{n}",
            *(f"enter{n}:", f"br label %loop{n}", f"loop{n}:"),
            f"%i{n} = phi i64 [{start.name}, %enter{n}], [%next{n}, %latch{n}]",
            *(*body, f"br label %latch{n}", f"latch{n}:"),
            *(f"%next{n} = add nuw nsw i64 %i{n}, 1", f"%more{n} = icmp ne i64 %next{n}, {end.name}"),
            *(f"br i1 %more{n}, label %loop{n}, label %exit{n}", f"exit{n}:"),
        ]
