"""The built-in intrinsics, by name. They are plain data; `tensor_intrin.py` makes the functions of one on first use."""

from sketchtune.ir.instructions import cpu, cuda

INSTRUCTIONS = cpu.INSTRUCTIONS | cuda.INSTRUCTIONS
