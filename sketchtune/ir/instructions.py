"""The built-in tensor intrinsics, as plain data: the product that each computes, and the features that it needs."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from sketchtune.ir import dtypes


class Operand(NamedTuple):
    dtype: str
    axes: str  # a letter for each dimension
    scope: str = "global"


class Pattern(NamedTuple):
    """`C += A * B`, multiplied in the type of C."""

    a: Operand
    b: Operand
    c: Operand
    sizes: Mapping[str, int]  # the extent of each loop, by its letter, outermost first

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.a, self.b, self.c

    def size(self, letter: str) -> int:
        return self.sizes.get(letter, 1)


class Instruction(NamedTuple):
    """A built-in intrinsic, which a builder turns into the machine's own instruction."""

    pattern: Pattern
    requires: tuple[str, ...]


def _dot(a: str, b: str, bits: int, feature: str) -> Instruction:
    sizes = {"n": bits // 32, "k": 32 // dtypes.bits(a)}
    return Instruction(Pattern(Operand(a, "k"), Operand(b, "nk"), Operand("int32", "n"), sizes), (feature,))


# The integer dot products of CPUs, named by mnemonic and vector bits. Each lane adds the dot product of 32 bits of A
# and its own 32 bits of B. None saturates: sums wrap, as all int32 arithmetic does.
_DOT_PRODUCTS = {
    "pmaddwd_128": _dot("int16", "int16", 128, "x86-64-v2"),
    "pmaddwd_256": _dot("int16", "int16", 256, "avx2"),
    "pmaddwd_512": _dot("int16", "int16", 512, "avx512bw"),
    "vpdpwssd_256": _dot("int16", "int16", 256, "avxvnni"),
    "vpdpwssd_512": _dot("int16", "int16", 512, "avx512vnni"),
    "vpdpbusd_256": _dot("uint8", "int8", 256, "avxvnni"),
    "vpdpbusd_512": _dot("uint8", "int8", 512, "avx512vnni"),
    "vpdpbusd_256_swapped": _dot("int8", "uint8", 256, "avxvnni"),
    "vpdpbusd_512_swapped": _dot("int8", "uint8", 512, "avx512vnni"),
    "sdot_128": _dot("int8", "int8", 128, "dotprod"),
    "udot_128": _dot("uint8", "uint8", 128, "dotprod"),
}

WARP, WARPGROUP = 32, 128

# A fragment is a matrix that lies in the registers of several threads. Its scope fixes their number and its layout.
MATRIX_A, MATRIX_B, SUMS, WARPGROUP_SUMS = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator", "wgmma.accumulator"
WARPGROUP_A = "wgmma.matrix_a"
FRAGMENT_LANES = {MATRIX_A: WARP, MATRIX_B: WARP, SUMS: WARP, WARPGROUP_A: WARPGROUP, WARPGROUP_SUMS: WARPGROUP}

DEPTH_BYTES = 32  # the length of a row of A, which is the same in every tensor core instruction
WARPGROUP_COLUMNS = (32, 64, 128, 256)

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int8": "s8", "uint8": "u8", "int32": "s32"}

_TYPES = [(half, half, "float32") for half in ("float16", "bfloat16")]
_TYPES += [(a, b, "int32") for a, b in product(("int8", "uint8"), repeat=2)]

# Name, rows, columns, scopes and feature. Our `mma` is two m16n8 instructions; one `ldmatrix` loads an operand.
_FORMS = [("mma", 16, 16, (MATRIX_A, MATRIX_B, SUMS), "sm_80")]
_FORMS += [("wgmma", 64, columns, ("shared", "shared", WARPGROUP_SUMS), "sm_90a") for columns in WARPGROUP_COLUMNS]
_FORMS += [("wgmma_rs", 64, n, (WARPGROUP_A, "shared", WARPGROUP_SUMS), "sm_90a") for n in WARPGROUP_COLUMNS]


def _tensor_core_instructions() -> dict[str, Instruction]:
    found = {}
    for (name, m, n, scopes, feature), types in product(_FORMS, _TYPES):
        k = DEPTH_BYTES // dtypes.itemsize(types[0])
        a, b, c = map(Operand, types, ("mk", "kn", "mn"), scopes)
        label = f"{name}_m{m}n{n}k{k}_{PTX_TYPES[a.dtype]}_{PTX_TYPES[b.dtype]}"
        if a.scope != WARPGROUP_A or a.dtype in dtypes.HALVES:
            found[label] = Instruction(Pattern(a, b, c, {"m": m, "n": n, "k": k}), (feature,))
    return found


INSTRUCTIONS = _DOT_PRODUCTS | _tensor_core_instructions()


def instruction_for(dtype: str, scope: str, columns: int) -> str:
    """The name of the instruction that multiplies an A of this type and scope by so many columns of the same type."""
    patterns = ((name, each.pattern) for name, each in INSTRUCTIONS.items())
    return next(
        name for name, p in patterns if (p.a.scope, p.a.dtype, p.b.dtype, p.size("n")) == (scope, dtype, dtype, columns)
    )
