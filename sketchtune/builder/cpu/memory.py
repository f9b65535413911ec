"""Loads and stores: for each pattern of addresses across the lanes, the cheapest instructions that follow it.

A mask says which lanes may touch memory. Nothing is assumed about alignment, which costs nothing on these processors.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sketchtune.builder.cpu.arithmetic import cast
from sketchtune.builder.cpu.code import Code, Value, constant, constants, suffix, type_of
from sketchtune.ir import dtypes

# A load that is masked off reads this instead: 64 lanes of 8 bytes.
ZEROS = "@zeros = private unnamed_addr constant [512 x i8] zeroinitializer, align 64"

# Lanes spread over up to this many vectors are loaded whole and shuffled; past it, single loads are fewer.
MAX_SHUFFLED_VECTORS = 3

# The 32-bit elements in 128 bits, the unit within which shuffles are cheapest on every target.
COLUMNS = 4

_ANY_ALIGNMENT = constant(1, "int32")


class Address(NamedTuple):
    """The address of a vector access: for each lane, the element `base + offsets[lane] + moving[lane]`."""

    dtype: str  # as stored
    base: Value
    offsets: Sequence[int]  # just one if all lanes have the same
    moving: Value | None
    epoch: int  # changes with each store to the buffer
    column: int | None = None  # set where unrolled copies read COLUMNS neighbours: which of them this one is


def can_transpose(dtype: str) -> bool:
    return dtypes.bits(dtype) == 32 or dtype in dtypes.HALVES


def advance(code: Code, dtype: str, pointer: Value, offset: Value) -> Value:
    lanes = max(pointer.lanes, offset.lanes)
    return code.pure("ptr", lanes, f"getelementptr {type_of(dtype)}, {pointer}, {offset}", pointer, offset)


def load(code: Code, address: Address, mask: Value) -> Value:
    dtype, _, offsets, moving, *_ = address
    first = min(offsets)
    span = max(offsets) - first + 1
    if moving is None and span == 1:
        return _load_run(code, address, first, 1, any_lane(code, mask))
    if moving is None and len(_runs(offsets)) == 1:
        return _load_run(code, address, first, span, mask)
    if moving is None and mask.known and span <= MAX_SHUFFLED_VECTORS * len(offsets):
        return code.shuffle(_load_run(code, address, first, span, mask), [at - first for at in offsets])
    is_apart = moving is None and len(_runs(offsets)) == len(offsets)
    if is_apart and address.column is not None and len(offsets) % COLUMNS == 0:
        return _load_column(code, address, address.column, mask)
    if moving is None and mask.known:
        # Narrow elements from a few interleaved rows, as in the packed operand of a dot product.
        if dtypes.itemsize(dtype) < 4 and len(_runs(ordered := sorted(set(offsets)))) < len(_runs(offsets)):
            return code.shuffle(load(code, address._replace(offsets=ordered), mask), list(map(ordered.index, offsets)))
        return code.concatenate([_load_run(code, address, offsets[run[0]], len(run), mask) for run in _runs(offsets)])
    pointers = _pointers(code, address)
    lanes = pointers.lanes
    name = f"llvm.masked.gather.{suffix(dtype, lanes)}.{suffix('ptr', lanes)}"
    args = pointers, _ANY_ALIGNMENT, code.broadcast(mask, lanes), constant(0, dtype, lanes)
    return code.here(dtype, lanes, code.call(type_of(dtype, lanes), name, *args), address.epoch)


def load_words(code: Code, address: Address, mask: Value) -> Value:
    """Load narrow elements as whole int32s. Arm would widen a vector of four bytes, and narrow it again."""
    offsets = address.offsets
    count = len(offsets) * dtypes.itemsize(address.dtype) // 4
    if len(_runs(offsets)) > 1:
        return code.bitcast(load(code, address, mask), "int32", count)
    return _load_run(code, address._replace(dtype="int32", base=_at(code, address, offsets[0])), 0, count, mask)


def store(code: Code, address: Address, value: Value, mask: Value) -> None:
    dtype, _, offsets, moving, *_ = address
    lanes = max(len(offsets), value.lanes, mask.lanes, moving.lanes if moving else 1)
    value = code.broadcast(value, lanes)
    offsets = list(offsets) * (lanes // len(offsets))
    runs = _runs(offsets)
    if moving is None and mask.known:
        if offsets == list(range(offsets[0], offsets[0] - lanes, -1)):
            runs = [range(lanes - 1, -1, -1)]
        for run in runs:
            code.line(f"store {code.shuffle(value, run)}, {_at(code, address, offsets[run[0]])}, align 1")
        return
    if moving is None and len(runs) == 1:
        name, where = f"store.{suffix(dtype, lanes)}.p0", _at(code, address, offsets[0])
    else:
        name = f"scatter.{suffix(dtype, lanes)}.{suffix('ptr', lanes)}"
        where = code.broadcast(_pointers(code, address), lanes)
    code.line(code.call("void", f"llvm.masked.{name}", value, where, _ANY_ALIGNMENT, code.broadcast(mask, lanes)))


def _load_column(code: Code, address: Address, column: int, mask: Value) -> Value:
    """Load one column by transposing in registers. All but the last shuffle are shared with the other columns."""
    masks = [mask if mask.lanes == 1 else code.shuffle(mask, [lane]) for lane in range(len(address.offsets))]
    rows = [_load_run(code, address, offset - column, COLUMNS, own) for offset, own in zip(address.offsets, masks)]
    a, b, c, d = (code.concatenate(rows[row::COLUMNS]) for row in range(COLUMNS))
    lanes = len(rows)

    def in_each_group(*picks: int) -> list[int]:
        return [group + pick for group in range(0, lanes, COLUMNS) for pick in picks]

    pair, place = column // 2 * 2, column % 2 * 2
    interleave = in_each_group(pair, lanes + pair, pair + 1, lanes + pair + 1)
    top, bottom = code.shuffle(a, interleave, b), code.shuffle(c, interleave, d)
    return code.shuffle(top, in_each_group(place, place + 1, lanes + place, lanes + place + 1), bottom)


def _load_run(code: Code, address: Address, first: int, lanes: int, mask: Value) -> Value:
    dtype, pointer = address.dtype, _at(code, address, first)
    if mask.lanes == 1 and not mask.known:
        code.declarations[ZEROS] = None
        pointer = code.select(mask, pointer, Value("@zeros", "ptr"))
    elif not mask.known:
        name = f"llvm.masked.load.{suffix(dtype, lanes)}.p0"
        call = code.call(type_of(dtype, lanes), name, pointer, _ANY_ALIGNMENT, mask, constant(0, dtype, lanes))
        return code.here(dtype, lanes, call, address.epoch)
    return code.here(dtype, lanes, f"load {type_of(dtype, lanes)}, {pointer}, align 1", address.epoch)


def _at(code: Code, address: Address, offset: int) -> Value:
    """Add a constant to the base address. The addition is not hoisted, so that LLVM folds it into the access."""
    text = f"getelementptr {type_of(address.dtype)}, {address.base}, i64 {offset}"
    return code.here("ptr", 1, text) if offset else address.base


def _pointers(code: Code, address: Address) -> Value:
    first = min(address.offsets)
    steps = constants([offset - first for offset in address.offsets], "index")
    if address.moving:
        moving = address.moving
        steps = moving if steps.known == 0 else code.binary("add", cast(code, moving, "index"), steps)
    return advance(code, address.dtype, _at(code, address, first), steps)


def _runs(offsets: Sequence[int]) -> list[range]:
    """Split the lanes into runs whose offsets are consecutive."""
    if list(offsets) == list(range(offsets[0], offsets[0] + len(offsets))):
        return [range(len(offsets))]
    starts = [lane for lane, offset in enumerate(offsets) if lane == 0 or offset != offsets[lane - 1] + 1]
    return [range(start, end) for start, end in zip(starts, [*starts[1:], len(offsets)])]


def any_lane(code: Code, mask: Value) -> Value:
    if mask.known is not None:
        return constant(mask.known, "bool")
    if mask.lanes == 1:
        return mask
    bits = code.bitcast(mask, f"bits{mask.lanes}", 1)
    return code.binary("icmp ne", bits, constant(0, bits.dtype))
