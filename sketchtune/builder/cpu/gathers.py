"""Gathers whose lanes usually lie close together, as when an image is resampled or an index is clamped at an edge.

    X[index]    ->    start = index[0] - slack
                      permute(X[start : start + window], index - start) if all lanes are in the window else X[index]

AVX-512 picks lanes from two registers in one instruction. A real gather takes a cycle or two for each lane.
"""

from sketchtune.builder.cpu import memory
from sketchtune.builder.cpu.arithmetic import cast
from sketchtune.builder.cpu.code import Code, Value, constant, type_of
from sketchtune.ir import dtypes

FEATURE = "avx512bw"
REGISTER_BITS = 512
# Fewer lanes are loaded one by one as fast as the window is tested. LLVM takes other counts apart at each branch.
LANES = (8, 16, 32, 64)
MAX_LANES = 16  # for one window: a register of 32-bit indices
SLACK = 4  # elements of the window before the first lane's, for the channels of a pixel that is read twice

_ALWAYS = constant(True, "bool")
_PERMUTES = {16: "hi", 32: "d", 64: "q"}  # by the bits of an element; bytes are widened


def window_of(dtype: str) -> int:
    """How many elements two registers hold."""
    return 2 * REGISTER_BITS // _bits(dtype)


def gather_nearby(code: Code, buffer: memory.Address, size: int, row: Value, index: Value) -> Value:
    """Load the elements at `row + index`, which are all in a buffer of `size` elements.

    Both are int32. The scalar `row` is kept apart so that gathers from several rows share their work on the `index`.
    """
    most = min(index.lanes, MAX_LANES, window_of(buffer.dtype) // 2)
    pieces = [range(first, first + most) for first in range(0, index.lanes, most)]
    return code.concatenate([_piece(code, buffer, size, row, code.shuffle(index, piece)) for piece in pieces])


def _bits(dtype: str) -> int:
    return max(dtypes.bits(dtype), min(_PERMUTES))


def _piece(code: Code, buffer: memory.Address, size: int, row: Value, index: Value) -> Value:
    dtype, lanes, window = buffer.dtype, index.lanes, window_of(buffer.dtype)
    lowest = code.binary("sub", code.shuffle(index, [0]), constant(SLACK, "int32"))
    start, places = code.binary("add", row, lowest), code.binary("sub", index, lowest)
    is_apart = memory.any_lane(code, code.binary("icmp uge", places, constant(window, "int32")))
    sticks_out = code.binary("icmp ugt", start, constant(size - window, "int32"))
    slot = code.on_entry("ptr", f"alloca {type_of(dtype, lanes)}")
    with code.nested() as apart:
        kept_here = code.here("int32", lanes, f"freeze {index}")  # or the addresses would be worked out on both paths
        anywhere = buffer._replace(moving=code.binary("add", row, kept_here))
        code.line(f"store {memory.load(code, anywhere, _ALWAYS)}, {slot}")
    with code.nested() as near:
        first = buffer._replace(base=memory.advance(code, dtype, buffer.base, start))
        code.line(f"store {_permuted(code, first, places)}, {slot}")
    code.branch(code.binary("or", is_apart, sticks_out), apart, near, is_rare=True)
    return code.here(dtype, lanes, f"load {type_of(dtype, lanes)}, {slot}")


def _permuted(code: Code, first: memory.Address, places: Value) -> Value:
    """Pick `places` from the window that starts at `first`."""
    dtype, bits, half = first.dtype, _bits(first.dtype), window_of(first.dtype) // 2
    stored, wide = f"uint{dtypes.bits(dtype)}", f"uint{bits}"
    low, high = (
        cast(code, memory.load(code, first._replace(dtype=stored, offsets=range(at, at + half)), _ALWAYS), wide)
        for at in (0, half)
    )
    picks = code.shuffle(cast(code, places, wide), [lane if lane < places.lanes else -1 for lane in range(half)])
    picks = code.freeze(picks)
    call = code.call(low.type, f"llvm.x86.avx512.vpermi2var.{_PERMUTES[bits]}.{REGISTER_BITS}", low, picks, high)
    picked = code.shuffle(code.here(wide, half, call), range(places.lanes))
    return code.bitcast(cast(code, picked, stored), dtype, places.lanes)
