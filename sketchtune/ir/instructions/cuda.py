"""The matrix instructions of tensor cores."""

from itertools import product

from sketchtune.ir import dtypes
from sketchtune.ir.products import Instruction, Operand, Pattern

WARP, WARPGROUP = 32, 128

# A fragment is a matrix that lies in the registers of several threads. Its scope says of how many, and in what order.
MATRIX_A, MATRIX_B, SUMS, WARPGROUP_SUMS = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator", "wgmma.accumulator"
FRAGMENT_LANES = {MATRIX_A: WARP, MATRIX_B: WARP, SUMS: WARP, WARPGROUP_SUMS: WARPGROUP}

DEPTH_BYTES = 32  # of a row of A, in every instruction
WARPGROUP_COLUMNS = (32, 64, 128, 256)

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int8": "s8", "uint8": "u8", "int32": "s32"}

_TYPES = [(half, half, "float32") for half in ("float16", "bfloat16")]
_TYPES += [(a, b, "int32") for a, b in product(("int8", "uint8"), repeat=2)]

# Name, rows, columns, scopes and feature. A square `mma` is two of the device's, and one `ldmatrix` loads an operand.
_FORMS = [("mma", 16, 16, (MATRIX_A, MATRIX_B, SUMS), "sm_80")]
_FORMS += [("wgmma", 64, columns, ("shared", "shared", WARPGROUP_SUMS), "sm_90a") for columns in WARPGROUP_COLUMNS]


def _instructions() -> dict[str, Instruction]:
    found = {}
    for (name, m, n, scopes, feature), types in product(_FORMS, _TYPES):
        k = DEPTH_BYTES // dtypes.itemsize(types[0])
        a, b, c = map(Operand, types, ("mk", "kn", "mn"), scopes)
        label = f"{name}_m{m}n{n}k{k}_{PTX_TYPES[a.dtype]}_{PTX_TYPES[b.dtype]}"
        found[label] = Instruction(Pattern(a, b, c, {"m": m, "n": n, "k": k}), (feature,))
    return found


INSTRUCTIONS = _instructions()
