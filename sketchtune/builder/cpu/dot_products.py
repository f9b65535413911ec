"""Replace the loops of each built-in dot-product intrinsic by one vector statement, which is one instruction.

    for n, k in grid(8, 2):                           for n in vectorized(8):
        C[n] += int32(A[k]) * int32(B[n, k])    ->        C[n] = pmaddwd_256(C[n], A[0], A[1], B[n, 0], B[n, 1])

The later passes see each load, so they keep C in registers as they do for any other sum.
"""

from sketchtune.builder.cpu.code import Code, Value, constant, type_of
from sketchtune.builder.tree import loop_pass
from sketchtune.ir.annotations import INSTRUCTION
from sketchtune.ir.expr import Extern, Load, Region
from sketchtune.ir.index import Index, Var
from sketchtune.ir.instructions import INSTRUCTIONS
from sketchtune.ir.stmt import Body, For, Store
from sketchtune.schedule import intrinsics
from sketchtune.target import Target

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}  # by the lanes of the result


@loop_pass
def select_dot_products(loop: For, target: Target) -> Body:
    if INSTRUCTION not in loop.attrs:
        return (loop,)
    a, b, c = intrinsics.instruction_operands(loop, target.features)
    lane, ks = Var("lane", c.sizes[-1]), [Index(k) for k in range(a.sizes[-1])]
    total = _element(c, lane.index)
    args = (total, *(_element(a, k) for k in ks), *(_element(b, lane.index, k) for k in ks))
    store = Store(total.buffer, total.indices, Extern(loop.attrs[INSTRUCTION], args, total.dtype))
    return (For(lane, (store,), "vectorized", attrs=loop.attrs),)


def _element(region: Region, *offsets: Index) -> Load:
    fixed = len(region.starts) - len(offsets)
    return Load(region.buffer, region.starts[:fixed] + tuple(map(Index.__add__, region.starts[fixed:], offsets)))


def dot_product(code: Code, name: str, total: Value, a: Value, b: Value) -> Value:
    """Emit a dot-product instruction, given one 32-bit word of A, and one of B for each lane."""
    pattern, lanes = INSTRUCTIONS[name].pattern, total.lanes
    words = code.broadcast(a, lanes), b

    def call(intrinsic: str, *args: Value) -> Value:
        return code.pure("int32", lanes, code.call(total.type, f"llvm.{intrinsic}", *args), *args)

    def elements() -> list[Value]:
        return [code.bitcast(word, pattern.b.dtype, lanes * pattern.size("k")) for word in words]

    match mnemonic := name.partition("_")[0]:
        case "pmaddwd":
            return code.binary("add", total, call(f"x86.{_PMADDWD[lanes]}", *elements()))
        case "sdot" | "udot":
            return call(f"aarch64.neon.{mnemonic}.v4i32.v16i8", total, *elements()[::-1])
    # The unsigned factor comes first. As words, the operands suit LLVM before and after release 22, which retyped them.
    return call(f"x86.avx512.{mnemonic}.{32 * lanes}", total, *(words if pattern.a.dtype == "uint8" else words[::-1]))


def product_of_halves(code: Code, a: Value, b: Value, target: Target) -> Value | None:
    """Multiply vectors of int32 that fit in 16 bits by `pmaddwd`. LLVM does so itself only if one is never negative."""
    lanes, width = max(a.lanes, b.lanes), target.vector_bytes // 4
    if target.arch == "aarch64" or lanes % width:
        return None
    factors, parts = code.same_lanes(a, code.binary("and", b, constant(0xFFFF, "int32"))), []
    for start in range(0, lanes, width):
        halves = [code.bitcast(code.shuffle(x, range(start, start + width)), "int16", 2 * width) for x in factors]
        call = code.call(type_of("int32", width), f"llvm.x86.{_PMADDWD[width]}", *halves)
        parts.append(code.pure("int32", width, call, *halves))
    return code.concatenate(parts)
