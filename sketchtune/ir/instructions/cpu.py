"""The integer dot products of CPUs. Each lane of a vector gains the product of 32 bits of A and its own 32 of B.

A name is the mnemonic and the bits of a vector. None of them saturates; sums wrap, as all int32 arithmetic does.
"""

from sketchtune.ir import dtypes
from sketchtune.ir.products import Instruction, Operand, Pattern


def _dot(a: str, b: str, bits: int, feature: str) -> Instruction:
    sizes = {"n": bits // 32, "k": 32 // dtypes.bits(a)}
    return Instruction(Pattern(Operand(a, "k"), Operand(b, "nk"), Operand("int32", "n"), sizes), (feature,))


INSTRUCTIONS = {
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
