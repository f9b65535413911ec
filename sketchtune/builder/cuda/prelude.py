"""What stands in front of a source's kernels: the paragraphs of prelude.cuh that they need, and their matrix products.

The inline PTX of a product names each of its registers, so no template can serve, and it is written here.
"""

import re
import textwrap
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from sketchtune.builder.cuda.expressions import TYPES
from sketchtune.ir import dtypes
from sketchtune.ir.instructions import DEPTH_BYTES, PTX_TYPES

MMA_COLUMNS = 8


class MmaSignature(NamedTuple):
    """A matrix instruction's types of accumulator and factors; for `wgmma`, also its width."""

    c: str
    a: str
    b: str
    columns: int | None = None
    from_registers: bool = False  # where `wgmma` takes A


def with_prelude(code: str, products: Iterable[MmaSignature] = ()) -> str:
    """Put in front of `code` the helpers that it uses. One pass from the end finds them: each uses earlier ones."""
    overloads = list(map(_overload, dict.fromkeys(products)))
    device: list[str] = []
    portable: list[str] = []
    words = set(re.findall(r"\w+", code))
    for name, is_device, text in reversed(_paragraphs()):
        if name in words:
            words.update(re.findall(r"\w+", text))
            (device if is_device else portable).insert(0, text)
    last = ["#ifdef __CUDACC__", *overloads, "#endif"] if overloads else []
    return "\n".join(["#ifdef __CUDACC__", *device, "#endif", *portable, *last, "", code])


@cache
def _paragraphs() -> list[tuple[str, bool, str]]:
    _, *paragraphs = files(__package__).joinpath("prelude.cuh").read_text().strip().split("\n\n")
    parts = [paragraph.removeprefix("// ").partition("\n") for paragraph in paragraphs]
    return [(head.partition(":")[0], head.endswith(": device"), text) for head, _, text in parts]


def _overload(product: MmaSignature) -> str:
    """Write the overload of `mma` or `wgmma` for one signature. The prelude's helpers call it."""
    c, a, b, columns, from_registers = product
    depth, types = DEPTH_BYTES // dtypes.itemsize(a), ".".join(PTX_TYPES[dtype] for dtype in (c, a, b))
    shape, count = f"Shape<{columns or MMA_COLUMNS}, {TYPES[a]}, {TYPES[b]}>", (columns or MMA_COLUMNS) // 2
    sums = "{" + ", ".join(f"%{n}" for n in range(count)) + "}"
    if from_registers:
        words = ["a0", "a1", "a2", "a3"]
        head = (
            f"void wgmma({shape}, Flag<tb>, {TYPES[c]}* c, unsigned {', unsigned '.join(words)}, unsigned long long b)"
        )
        code = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{types} {sums}, "
        code += "{{%{}, %{}, %{}, %{}}}, %{}, 1, 1, 1, %{};".format(*range(count, count + 6))
        template, inputs = "template <int tb> ", [*(f'"r"({word})' for word in words), '"l"(b)', '"n"(tb)']
    elif columns:
        head = f"void wgmma({shape}, Flag<ta>, Flag<tb>, {TYPES[c]}* c, unsigned long long a, unsigned long long b)"
        code = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{types} {sums}, %{count}, %{count + 1}, 1"
        code += f", 1, 1, %{count + 2}, %{count + 3};" if dtypes.is_float(c) else ";"  # signs, and transposes
        template, inputs = "template <int ta, int tb> ", ['"l"(a)', '"l"(b)', '"n"(ta)', '"n"(tb)']
    else:
        words = ["a0", "a1", "a2", "a3", "b0", "b1"]
        head = f"void mma({shape}, {TYPES[c]}* c, {', '.join(f'unsigned {word}' for word in words)})"
        code = f"mma.sync.aligned.m16n8k{depth}.row.col.{types}.{PTX_TYPES[c]} {sums}, "
        code += f"{{%4, %5, %6, %7}}, {{%8, %9}}, {sums};"
        template, inputs = "", [f'"r"({word})' for word in words]
    outputs = ", ".join(f'"+{"f" if dtypes.is_float(c) else "r"}"(c[{n}])' for n in range(count))
    lines = [f'"{line} "' for line in textwrap.wrap(code, 110)]
    lines += textwrap.wrap(f": {outputs} : {', '.join(inputs)});", 112)
    return "\n    ".join([f"{template}__device__ __forceinline__\n{head} {{\n  asm volatile(", *lines]) + "\n}"
