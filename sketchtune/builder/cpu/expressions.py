"""Emit expressions, for one iteration of the unrolled loops and one vector of the vector loop at a time.

Expressions have no branches. Only a load can fail, so the side of a choice that is not taken is computed under a mask
that stops its loads, and then dropped.
"""

from collections.abc import Callable, Sequence
from itertools import count, cycle
from typing import NamedTuple

from sketchtune.builder.check_indices import STATUS
from sketchtune.builder.cpu import bit_fields, gathers, memory
from sketchtune.builder.cpu.arithmetic import apply, cast, conjunction, nearest_integer, negation
from sketchtune.builder.cpu.code import Code, Value, constant, constants, type_of
from sketchtune.builder.cpu.dot_products import dot_product, product_of_halves
from sketchtune.builder.cpu.keep_in_registers import REGISTER
from sketchtune.builder.tree import slack
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Load, Op
from sketchtune.ir.index import MEMORY, Digit, Index, Opaque, Var
from sketchtune.ir.stmt import Store
from sketchtune.target import Target

ALWAYS = constant(True, "bool")


class EmittedIndex(NamedTuple):
    """An index with the unrolled loops filled in: a constant for each lane, plus terms that add up to `lo` to `hi`."""

    offsets: Sequence[int]  # just one if all lanes have the same
    terms: list[tuple[Value, int]]
    lo: int
    hi: int

    @property
    def least(self) -> int:
        return self.lo + min(self.offsets)

    @property
    def greatest(self) -> int:
        return self.hi + max(self.offsets)

    @property
    def narrowest(self) -> str:
        """The type to compute the index in: int32 for a vector of small values, so that a register has more lanes."""
        in_lanes = len(self.offsets) > 1 or any(value.lanes > 1 for value, _ in self.terms)
        return "int32" if in_lanes and self.least >= -(2**31) and self.greatest < 2**31 else "index"


class Expressions:
    def __init__(self, code: Code, outer: Callable[[Var | Buffer], Value], target: Target) -> None:
        self.code = code
        self.target = target
        self.outer = outer  # finds what is defined outside this function
        self.values: dict[Var | Buffer, Value] = {}  # loop counters, and where buffers start
        self.fixed: dict[Var, Sequence[int]] = {}  # the value of an unrolled loop, or the values of a vector's lanes
        self.column: Var | None = None  # the enclosing loop that `group_transposes` made, if any
        self._epochs: dict[Buffer, int] = {}
        self._clock = count(1)
        self._slacks: dict[int, tuple[Expr, Index | None]] = {}  # by id, since hashing a tree is slow

    def lookup(self, key: Var | Buffer) -> Value:
        if (value := self.values.get(key)) is None:
            value = self.values[key] = self.outer(key)
        return value

    def value(self, expr: Expr, mask: Value) -> Value:
        """Emit `expr`. Its value is right in the lanes of `mask`, and arbitrary in the others."""
        match expr:
            case Load(buffer, (index,)):
                return self._load(buffer, index, mask)
            case Op():
                return self._operator(expr, mask)
            case Extern(name, args):
                total, *terms = (arg for arg in args if isinstance(arg, Load))
                a, b = self._words(terms[: len(terms) // 2], mask), self._words(terms[len(terms) // 2 :], mask)
                return dot_product(self.code, name, self.value(total, mask), a, b)
            case Index():
                return self.total(self.sum(expr, mask), "index")
        assert isinstance(expr, Const)
        return constant(expr.value, expr.dtype)

    def store(self, store: Store, mask: Value) -> None:
        buffer = store.buffer
        value = self.value(store.value, mask)
        address, _ = self._address(buffer, store.indices[0], mask)
        value = cast(self.code, value, address.dtype)
        if buffer.scope == REGISTER and not mask.known:  # a masked store would pin the tile to memory
            value, mask = self.code.select(mask, value, memory.load(self.code, address, ALWAYS)), ALWAYS
        memory.store(self.code, address, value, mask)
        self.forget(buffer)

    def forget(self, buffer: Buffer) -> None:
        """Stop reusing earlier loads from `buffer`. Epochs never repeat, since two buffers may share an address."""
        self._epochs[buffer] = next(self._clock)

    def sum(self, index: Index, mask: Value) -> EmittedIndex:
        const, lo, hi = index.const, 0, 0
        offsets: Sequence[int] = (0,)
        terms = []
        for atom, coefficient in index.terms:
            if isinstance(atom, Var):
                part = self.fixed.get(atom) or self.lookup(atom)
            elif isinstance(atom, Digit):
                part = self._digit(atom, mask)
            else:
                part = self.value(atom.expr, mask)
            if isinstance(part, Value):
                terms.append((part, coefficient))
                lo += coefficient * (atom.lo if coefficient > 0 else atom.hi)
                hi += coefficient * (atom.hi if coefficient > 0 else atom.lo)
            elif len(part) == 1:
                const += coefficient * part[0]
            else:
                offsets = [old + coefficient * new for old, new in zip(cycle(offsets), part)]
        # Outer loops first, so that partial sums are made outside the inner ones.
        terms.sort(key=lambda term: (term[0].lanes, term[0].depth))
        return EmittedIndex([const + offset for offset in offsets], terms, lo, hi)

    def total(self, index: EmittedIndex, dtype: str) -> Value:
        result = None
        for value, coefficient in index.terms:
            term = self._scaled(value, coefficient, dtype)
            result = self.code.binary("add", result, term) if result else term
        offsets = constants(index.offsets, dtype)
        return offsets if result is None else result if offsets.known == 0 else self.code.binary("add", result, offsets)

    def _scaled(self, value: Value, coefficient: int, dtype: str) -> Value:
        value = cast(self.code, value, dtype)
        return value if coefficient == 1 else self.code.binary("mul", value, constant(coefficient, dtype))

    def _digit(self, digit: Digit, mask: Value) -> Value | Sequence[int]:
        source = self.sum(digit.source, mask)
        if not source.terms:
            quotients = [offset // digit.divisor for offset in source.offsets]
            digits = [quotient % digit.modulus for quotient in quotients] if digit.modulus else quotients
            return digits if len(set(digits)) > 1 else digits[:1]
        dtype = source.narrowest if max(digit.divisor, digit.modulus or 0) < 2**31 else "index"
        value = self.total(source, dtype)
        for name, unsigned, operand in (("floordiv", "udiv", digit.divisor), ("floormod", "urem", digit.modulus)):
            if operand and (name, operand) != ("floordiv", 1):
                by = constant(operand, dtype)
                value = (
                    self.code.binary(unsigned, value, by) if source.least >= 0 else apply(self.code, name, value, by)
                )
        return value

    def _address(self, buffer: Buffer, index: Index, mask: Value) -> tuple[memory.Address, bool]:
        """Return an element's address, and whether that is inside the buffer even in lanes that are masked off."""
        dtype = "uint8" if buffer.dtype == "bool" else buffer.dtype
        # All copies of a tile share the part of the index that its loops do not move, so that is worked out once.
        # Copies of a scope may put one buffer in different places, so the key is where it starts.
        memo, start = self.code.scopes[-1].memo, self.lookup(buffer)
        if (parts := memo.get((start, dtype, index))) is None:
            shared = [
                term for term in index.terms if MEMORY not in term[0].vars and term[0].vars.isdisjoint(self.fixed)
            ]
            own = Index(index.const, tuple(term for term in index.terms if term not in shared))
            outside = self.sum(Index(0, tuple(shared)), mask)
            parts = memo[start, dtype, index] = self._advanced(dtype, start, outside), outside, own
        base, outside, own = parts
        inside = self.sum(own, mask)
        in_lanes = [term for term in inside.terms if term[0].lanes > 1]
        moving = self.total(EmittedIndex((0,), in_lanes, 0, 0), "index") if in_lanes else None
        base = self._advanced(dtype, base, inside)
        within = outside.lo + inside.least >= 0 and outside.hi + inside.greatest < buffer.shape[0]
        return memory.Address(dtype, base, inside.offsets, moving, self._epochs.get(buffer, 0)), within

    def _advanced(self, dtype: str, base: Value, index: EmittedIndex) -> Value:
        """Advance `base` by the terms of `index` that are the same in all lanes."""
        pointer = base
        for value, coefficient in index.terms:
            if value.lanes == 1:
                pointer = memory.advance(self.code, dtype, pointer, self._scaled(value, coefficient, "index"))
        # Frozen, the pointer is one use to LLVM's strength reduction. Weighing each constant offset from it as a use
        # of its own took 40% of LLVM's time.
        return base if pointer is base else self.code.freeze(pointer)

    def _load(self, buffer: Buffer, index: Index, mask: Value) -> Value:
        address, within = self._address(buffer, index, mask)
        column = self.column
        if column and memory.can_transpose(buffer.dtype) and (index - column.index).vars.isdisjoint((column, MEMORY)):
            address = address._replace(column=self.fixed[column][0])
        if address.moving and (within or mask.known) and (value := self._load_nearby(buffer, address, index, mask)):
            return cast(self.code, value, buffer.dtype)
        is_narrow = buffer.itemsize < 4
        if not within and mask.lanes > 1 and is_narrow and len(address.offsets) > 1 and address.moving is None:
            return cast(self.code, self._load_narrow(address, self.sum(index, mask), buffer, mask), buffer.dtype)
        return cast(self.code, memory.load(self.code, address, ALWAYS if within else mask), buffer.dtype)

    def _load_nearby(self, buffer: Buffer, address: memory.Address, index: Index, mask: Value) -> Value | None:
        """Gather from a window where a formula gives the index. One that is loaded may point anywhere."""
        is_formula = MEMORY not in index.vars and any(isinstance(atom, Opaque) for atom, _ in index.terms)
        if not is_formula or gathers.FEATURE not in self.target.features:
            return None
        flat, size = self.sum(index, mask), buffer.shape[0]
        # Every lane is inside the buffer, so the sum is right in 32 bits even if a part of it wraps.
        fits = max(map(abs, (size, *flat.offsets, *(coefficient for _, coefficient in flat.terms)))) < 2**30
        row, in_lanes = ([term for term in flat.terms if (term[0].lanes > 1) == side] for side in (False, True))
        if not fits or size < gathers.window_of(address.dtype) or in_lanes[0][0].lanes not in gathers.LANES:
            return None
        whole = memory.Address(address.dtype, self.lookup(buffer), (0,), None, address.epoch)
        steps = [offset - flat.offsets[0] for offset in flat.offsets]
        parts = EmittedIndex(flat.offsets[:1], row, 0, 0), EmittedIndex(steps, in_lanes, 0, 0)
        return gathers.gather_nearby(self.code, whole, size, *(self.total(part, "int32") for part in parts))

    def _load_narrow(self, address: memory.Address, index: EmittedIndex, buffer: Buffer, mask: Value) -> Value:
        """Load 8- or 16-bit elements. Few processors can mask those, so the mask is used only at the buffer's ends."""
        code, lowest = self.code, min(index.offsets)
        starts = max(buffer.shape[0] - (max(index.offsets) - lowest), 0)  # start offsets that keep all lanes inside
        first = self.total(index._replace(offsets=(lowest,)), "index")
        slot = code.on_entry("ptr", f"alloca {type_of(address.dtype, len(address.offsets))}")
        sides = []
        for heeded in (ALWAYS, mask):
            with code.nested() as lines:
                value = memory.load(code, address, heeded)
                code.line(f"store {value}, {slot}")
            sides.append(lines)
        code.branch(code.binary("icmp ult", first, constant(starts, "index")), *sides)
        return code.here(value.dtype, value.lanes, f"load {value.type}, {slot}")

    def _words(self, loads: Sequence[Load], mask: Value) -> Value:
        """Combine these narrow loads, which lie at constant distances, into a 32-bit word for each lane."""
        (first,) = loads[0].indices
        address, _ = self._address(loads[0].buffer, first, mask)
        offsets = [offset + (load.indices[0] - first).const for offset in address.offsets for load in loads]
        return memory.load_words(self.code, address._replace(offsets=offsets), mask)

    def _operator(self, expr: Op, mask: Value) -> Value:
        code, name, args = self.code, expr.name, expr.args
        if name in ops.CHOICES or name in ("and", "or"):
            sides = {"and": (args[1], ops.FALSE), "or": (ops.TRUE, args[1])}.get(name, args[1:])
            return self._choice(self.value(args[0], mask), sides[0], sides[1], mask)
        if name == "add" and isinstance(args[1], Op) and args[1].name == ops.PRODUCT:
            return code.intrinsic("fmuladd", *(self.value(arg, mask) for arg in (*args[1].args, args[0])))
        if name == ops.CHECK:
            return self._checked(expr, mask)
        if name in ops.COMPARISONS and (test := self._inequality(expr, mask)):
            return test
        if name == "cast" and isinstance(args[0], Index):
            index = self.sum(args[0], mask)
            total = self.total(index, index.narrowest)
            is_known = isinstance(total.known, int) and dtypes.fits(total.known, total.known, expr.dtype)
            return constant(index.offsets[0], expr.dtype) if is_known else cast(code, total, expr.dtype)
        if name == "cast" and expr.dtype == "float32" and (field := self._field_as_float(args[0], mask)):
            return field
        if name == "cast" and (narrowed := bit_fields.in_bytes(expr)):
            return cast(code, self.value(narrowed, mask), expr.dtype)
        match expr:
            case Op("cast", (Op("round", (real,), "float32"),), "int32") if self.target.arch != "aarch64":
                return nearest_integer(code, self.value(real, mask))
        values = [self.value(arg, mask) for arg in args]
        if name == "cast":
            return cast(code, values[0], expr.dtype)
        if name == "mul" and expr.dtype == "int32" and all(map(_is_a_signed_half, args)):
            return product_of_halves(code, values[0], values[1], self.target) or apply(code, name, *values)
        return negation(code, values[0]) if name == "not" else apply(code, name, *values)

    def _field_as_float(self, expr: Expr, mask: Value) -> Value | None:
        """Emit the conversion of a bit field, if `expr` is one whose place the unrolled loops decide."""
        if field := bit_fields.field_of(expr):
            match self.sum(field.shift, mask):
                case EmittedIndex([shift], []) if 0 <= shift < 2 * bit_fields.HALF:
                    word, zero = self.value(field.word, mask), self.value(field.zero_point or Const(0, "int32"), mask)
                    return bit_fields.as_float(self.code, word, shift, field.mask, zero)
        return None

    def _choice(self, condition: Value, then: Expr, otherwise: Expr, mask: Value) -> Value:
        code = self.code
        if condition.known is not None:
            return self.value(then if condition.known else otherwise, mask)
        first = self.value(then, conjunction(code, mask, condition))
        if otherwise == ops.FALSE:
            return conjunction(code, condition, first)
        elsewhere = mask if isinstance(otherwise, Const) else conjunction(code, mask, negation(code, condition))
        return code.select(condition, first, self.value(otherwise, elsewhere))

    def _checked(self, check: Op, mask: Value) -> Value:
        """Emit a bounds check. An index that fails it becomes 0, and the check's number is stored in the status."""
        code, (index, limit, number) = self.code, (self.value(arg, mask) for arg in check.args)
        index = code.freeze(index)  # in a lane that is masked off, it may come from an element that was never written
        is_wrong = code.binary("icmp uge", index, limit)
        fails, seen = memory.any_lane(code, conjunction(code, mask, is_wrong)), code.scopes[-1].memo
        if fails.name not in seen:
            seen[fails.name] = None
            code.branch(fails, [f"store volatile i32 {number.name}, {self.lookup(STATUS)}"], [], is_rare=True)
        return code.select(is_wrong, constant(0, "index"), index)

    def _inequality(self, expr: Op, mask: Value) -> Value | None:
        """Emit an inequality on loop variables, as a constant if the unrolled loops decide it. None for other tests."""
        if id(expr) not in self._slacks:
            self._slacks[id(expr)] = expr, slack(expr)
        index = self._slacks[id(expr)][1]
        if index is None or max(-index.lo, index.hi) > dtypes.limits("index")[1]:
            return None
        known = self.sum(index, mask)
        if known.least >= 0 or known.greatest < 0:
            return constant(known.least >= 0, "bool")
        if not known.terms:
            return constants([offset >= 0 for offset in known.offsets], "bool")
        # The constants go to the other side, so that all copies of a tile share the left one.
        dtype = known.narrowest if max(map(abs, (known.lo, known.hi, *known.offsets))) < 2**31 else "index"
        left = self.total(known._replace(offsets=(0,)), dtype)
        return self.code.binary("icmp sge", left, constants([-offset for offset in known.offsets], dtype))


def _is_a_signed_half(factor: Expr) -> bool:
    lo, hi = ops.value_range(factor)
    return lo < 0 and lo < hi and dtypes.fits(lo, hi, "int16")
