"""The matrix instructions of tensor cores."""

from sketchtune.ir.products import Instruction

INSTRUCTIONS: dict[str, Instruction] = {}
