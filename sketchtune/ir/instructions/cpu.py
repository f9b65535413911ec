"""The integer dot products of CPUs. Each lane of a vector gains the product of 32 bits of A and its own 32 of B."""

from sketchtune.ir.products import Instruction

INSTRUCTIONS: dict[str, Instruction] = {}
