"""Running a nest of the reference as native code, where the evaluator would step through it in Python.

The nest is built as it is written, by none of the passes that make kernels fast. For the reference proper, it is first
rewritten to compute in float64, and to keep a magnitude beside each value.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from threading import Timer
from types import SimpleNamespace
from typing import Any

import numpy as np

from sketchtune.builder.clear_buffers import zero_fill
from sketchtune.builder.cpu.compiled import CpuCompiled, compile_cpu
from sketchtune.builder.cpu.lower import PLAIN_PASSES
from sketchtune.builder.tree import allocated_in
from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.dtypes import Array
from sketchtune.ir.edits import branch, scope
from sketchtune.ir.evaluator.machine import Machine
from sketchtune.ir.evaluator.magnitudes import Number, magnitude_of
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.flatten import elements
from sketchtune.ir.index import ZERO, Index
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, Store
from sketchtune.ir.trips import entry_conditions, is_unbounded, without
from sketchtune.language import functions
from sketchtune.language.func import PrimFunc
from sketchtune.language.value import Value, apply
from sketchtune.runtime.bound import call_entry
from sketchtune.runtime.native import LoadedCode, runtime
from sketchtune.target import Target

# The NumPy functions that the rules for magnitudes call, as builders of expressions.
_FUNCTIONS = SimpleNamespace(
    floor=functions.floor,
    log=functions.log,
    exp=functions.exp,
    where=functions.Select,
    maximum=partial(apply, "max"),
    fmax=lambda x, least: functions.Select(x > least, x, least),
)


TIMEOUT = 10.0  # seconds for a nest with a `while` loop, unless the user gives a timeout: some 10^9 trips
_ALARM = Buffer("alarm", (2,), "int32")  # Loops without a real bound end once its first element is set.


class EndlessLoopError(Error):
    """A loop of the program did not end in the time that the reference was given."""


def run_natively(stmt: Stmt, machine: Machine, timeout: float = TIMEOUT) -> None:
    """Run a top-level statement of a flattened program on the machine's storage. `timeout` is for a `while` loop."""
    private = set(allocated_in((stmt,)))
    translation, arrays = _Translation(machine), dict[Buffer, Array]()
    for buffer in dict.fromkeys(each.buffer for each in elements((stmt,)) if each.buffer not in private):
        values, magnitudes, _ = machine.storage(buffer)
        value, magnitude = translation.declare(buffer, values.dtype.name, magnitudes is not None)
        arrays |= {value: values} | ({magnitude: magnitudes} if magnitude and magnitudes is not None else {})
    arrays[_ALARM] = alarm = np.zeros(_ALARM.shape, _ALARM.dtype)
    compiled, code = _built(PrimFunc("reference", tuple(arrays), Definition("root", (), translation.body((stmt,)))))
    args = np.array([array.ctypes.data for array in arrays.values()], np.uintp)
    with _ringing(alarm, timeout) if translation.may_not_end else nullcontext():
        call_entry(code.run, compiled, args, None, [buffer.name for buffer in arrays])


@contextmanager
def _ringing(alarm: Array, timeout: float) -> Iterator[None]:
    """Set the alarm after so many seconds. That is then the error, whatever went wrong once loops were cut short."""
    (timer := Timer(timeout, alarm.fill, [1])).start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if alarm[0]:
            raise EndlessLoopError(f"a loop had not ended after {timeout:g} s") from None


@lru_cache(maxsize=32)  # One check runs the same nests on several sets of inputs.
def _built(func: PrimFunc) -> tuple[CpuCompiled, LoadedCode]:
    compiled = compile_cpu(func, Target("cpu"), PLAIN_PASSES)
    return compiled, runtime().load(compiled.object_code)


class _Translation(Rewrite):
    """Rewrites each expression as one statement for each operator, so that its magnitude can reuse the parts."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.wide = machine.wide
        self.magnitudes = machine.magnitudes and machine.magnitudes._replace(xp=_FUNCTIONS)
        self.storage: dict[Buffer, tuple[Buffer, Buffer | None]] = {}
        self.lines: list[Stmt] = []
        self.temporaries: list[Buffer] = []
        self.may_not_end = False

    def declare(self, buffer: Buffer, dtype: str, has_magnitudes: bool) -> tuple[Buffer, Buffer | None]:
        values = Buffer(buffer.name, buffer.shape, dtype)
        self.storage[buffer] = values, replace(values, dtype="float64") if has_magnitudes else None
        return self.storage[buffer]

    def held_as(self, dtype: str) -> str:
        return "float64" if self.wide and dtypes.is_float(dtype) else dtype

    def body(self, body: Body) -> Body:
        outer = self.lines, self.temporaries
        lines, temporaries = self.lines, self.temporaries = list[Stmt](), list[Buffer]()
        for stmt in body:
            self.statement(stmt)
        self.lines, self.temporaries = outer
        return scope(temporaries, tuple(lines))

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case For() if is_unbounded(stmt):
                conditions = list(entry_conditions(body := self.body(stmt.body)))
                # A loop that writes to the alarm's buffer reads it anew in each iteration.
                is_awake = ops.op("eq", Load(_ALARM, (ZERO,)), 0)
                touch = Store(_ALARM, (Index(1),), ops.const(0, _ALARM.dtype))
                self.lines.append(For(stmt.var, branch([is_awake, *conditions], (touch, *without(conditions, body)))))
                self.may_not_end = True
            case For():
                self.lines.append(For(stmt.var, self.body(stmt.body)))
            case If():
                condition = self.expr(stmt.condition)
                self.lines.append(If(condition, self.body(stmt.body), self.body(stmt.orelse)))
            case Block(definition):
                for buffer in definition.allocs:
                    self.allocate(buffer)
                    self.statement(*zero_fill(buffer))
                for inner in definition.body:
                    self.statement(inner)
            case Store():
                number = self.number(stmt.value)
                (values, magnitudes), indices = self.storage[stmt.buffer], self.indices(stmt.indices)
                if magnitudes:
                    self.lines.append(Store(magnitudes, indices, ops.cast(magnitude_of(number).expr, "float64")))
                self.lines.append(Store(values, indices, ops.cast(number.value.expr, values.dtype)))

    def allocate(self, buffer: Buffer) -> None:
        has_magnitudes = bool(self.magnitudes) and dtypes.is_float(buffer.dtype)
        self.temporaries += filter(None, self.declare(buffer, self.held_as(buffer.dtype), has_magnitudes))

    def expr(self, expr: Expr) -> Expr:
        """Translate an expression without its magnitude. It stays one expression, so a guard stays a trip count."""
        dtype = self.held_as(expr.dtype)
        match expr:
            case Index():
                return self.index(expr)
            case Const():
                return ops.const(expr.value, dtype)
            case Load(buffer):
                return ops.cast(Load(self.storage[buffer][0], self.indices(expr.indices)), dtype)
            case Op("cast", (inner,)):
                return self.converted(self.expr(inner), inner.dtype, expr.dtype)
            case Op(name, (inner,)) if name in ops.REINTERPRETS:
                return ops.cast(ops.op(name, ops.cast(self.expr(inner), inner.dtype)), dtype)
        assert isinstance(expr, Op)
        return ops.op(expr.name, *map(self.expr, expr.args))

    def converted(self, value: Expr, old: str, new: str) -> Expr:
        """Cast a value that the program holds as `old`. Only a cast to a narrower type rounds."""
        is_exact = dtypes.is_float(old) and dtypes.holds(new, old)
        return ops.cast(value if is_exact else ops.cast(value, new), self.held_as(new))

    def number(self, expr: Expr) -> Number:
        """Translate an expression into a `Number` whose value and magnitude are symbolic `Value`s."""
        if not (self.magnitudes and dtypes.is_float(expr.dtype) and isinstance(expr, Load | Op)):
            return Number(Value(self.expr(expr)))
        match expr:
            case Load(buffer):
                magnitudes = self.storage[buffer][1]
                return Number(
                    Value(self.expr(expr)), magnitudes and Value(Load(magnitudes, self.indices(expr.indices)))
                )
            case Op(name, (test, *sides)) if name in ops.CHOICES:
                self.allocate(chosen := Buffer("chosen", (), expr.dtype))
                then, otherwise = ((Store(chosen, (), side),) for side in sides)
                self.statement(If(test, then, otherwise))
                return self.number(Load(chosen, ()))
            case Op("cast", (inner,)):
                value, magnitude = self.number(inner)
                return Number(Value(self.converted(value.expr, inner.dtype, expr.dtype)), magnitude)
            case Op(name) if name in ops.REINTERPRETS:
                return Number(Value(self.expr(expr)))
        args = [self.number(arg) for arg in expr.args]
        result = self.kept(Value(ops.op(expr.name, *(arg.value.expr for arg in args))))
        magnitude = self.magnitudes.of(expr.name, result, args)
        return Number(result, None if magnitude is None else self.kept(magnitude))

    def kept(self, value: Any) -> Any:
        self.temporaries.append(temporary := Buffer("part", (), value.dtype))
        self.lines.append(Store(temporary, (), value.expr))
        return Value(Load(temporary, ()))
