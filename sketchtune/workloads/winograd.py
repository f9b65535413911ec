"""3x3 convolution by Winograd's F(4x4, 3x3): each 4x4 tile of output takes 36 products a channel instead of 144.

    output = A' ((G w G') * (B' tile B)) A

The weights come transformed already, by `winograd_weights`.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.analysis.constants import LAYOUT_FREE
from sketchtune.errors import Error, needs_memory
from sketchtune.language import te
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.arguments import plain_array
from sketchtune.schedule.primitives.transforms import matrices
from sketchtune.workloads.convolutions import padded_with, positions

_POINTS = (0.0, -1.0, 1.0, 0.5, -2.0)  # and infinity
_TILE, _KERNEL = 4, 3
_ALPHA = _TILE + _KERNEL - 1

# For each layout, the order of every tensor's dimensions: (a, b) is the place in a tile, p the tile, c the channel.
_LAYOUTS = {
    "nhwc": {"image": "nhwc", "weight": "aboi", "input_tile": "abpc", "packed": "abpc", "inverse": "abpc"},
    "nchw": {"image": "nchw", "weight": "abio", "input_tile": "cpab", "packed": "abcp", "inverse": "cpab"},
}


@needs_memory("transform the weights")
def winograd_weights(weights: NDArray[Any], layout: str = "NHWC") -> NDArray[np.float32]:
    """`[3, 3, ci, co]` weights as the Winograd workloads take them: `[6, 6, co, ci]`, or for NCHW `[6, 6, ci, co]`."""
    if layout.lower() not in _LAYOUTS:
        raise Error(f"unknown layout {layout!r}; the layouts are NHWC and NCHW")
    weights = plain_array("the array of weights", weights)
    if weights.ndim != 4 or weights.shape[:2] != (_KERNEL, _KERNEL):
        raise Error(f"the weights must have the shape (3, 3, ci, co), not {weights.shape}")
    _, g, _ = matrices(_POINTS, _KERNEL)
    transformed = np.einsum(f"ah,hwio,bw->{_LAYOUTS[layout.lower()]['weight']}", g, weights, g)
    return np.ascontiguousarray(transformed, np.float32)


def _constant(matrix: NDArray[np.float64], name: str) -> Any:
    """A matrix as a formula that reads nothing, so that it folds away once inlined into unrolled loops."""

    def element(i: Any, j: Any) -> Any:
        value = te.const(0.0)
        for row, column in np.argwhere(matrix):
            value = te.Select(te.all(i == row, j == column), float(matrix[row, column]), value)
        return value

    return te.compute(matrix.shape, element, name, attrs={"const_matrix": True, "schedule_rule": "None"})


def _winograd(layout: str, batch: int, h: int, w: int, ci: int, co: int, padding: int) -> PrimFunc:
    def order(tensor: str, **by_letter: Any) -> list[Any]:
        return [by_letter[letter] for letter in _LAYOUTS[layout][tensor]]

    def stage(name: str, tensor: str, sizes: dict[str, int], element: Any, **attrs: Any) -> Any:
        letters = _LAYOUTS[layout][tensor]
        shape = order(tensor, **sizes)
        return te.compute(shape, lambda *i: element(**dict(zip(letters, i))), name, attrs=attrs, varargs_names=letters)

    out_h, out_w = positions([h + 2 * padding, w + 2 * padding], _KERNEL)
    rows, columns = -(-out_h // _TILE), -(-out_w // _TILE)
    tiles = {"a": _ALPHA, "b": _ALPHA, "p": batch * rows * columns}
    data = te.placeholder(order("image", n=batch, h=h, w=w, c=ci), name="data")
    weight = te.placeholder(order("weight", a=_ALPHA, b=_ALPHA, i=ci, o=co), name="weight")
    margin = _TILE if layout == "nhwc" else _KERNEL - 1  # NHWC pads to a whole tile more, as TVM does
    whole = order("image", n=batch, h=rows * _TILE + margin, w=columns * _TILE + margin, c=ci)
    before = order("image", n=0, h=padding, w=padding, c=0)
    padded = padded_with(0.0, data, before, whole, "data_pad", schedule_rule="None")
    a_values, _, b_values = matrices(_POINTS, _KERNEL)
    a_matrix, b_matrix = _constant(a_values, "A"), _constant(b_values, "B")
    r_a, r_b = te.reduce_axis((0, _ALPHA), "r_a"), te.reduce_axis((0, _ALPHA), "r_b")
    rc = te.reduce_axis((0, ci), "rc")

    def cut(a: Any, b: Any, p: Any, c: Any) -> Any:
        y, x = p // columns % rows * _TILE + a, p % columns * _TILE + b
        return padded[order("image", n=p // (rows * columns), h=y, w=x, c=c)]

    def pack(a: Any, b: Any, p: Any, c: Any) -> Any:
        pixel = input_tile[order("input_tile", a=r_a, b=r_b, p=p, c=c)]
        return te.sum(pixel * b_matrix[r_a, a] * b_matrix[r_b, b], [r_a, r_b])

    def multiply(a: Any, b: Any, p: Any, c: Any) -> Any:
        return te.sum(
            data_pack[order("packed", a=a, b=b, p=p, c=rc)] * weight[order("weight", a=a, b=b, i=rc, o=c)], rc
        )

    def unpack(a: Any, b: Any, p: Any, c: Any) -> Any:
        product = bgemm[order("packed", a=r_a, b=r_b, p=p, c=c)]
        return te.sum(product * a_matrix[r_a, a] * a_matrix[r_b, b], [r_a, r_b])

    def paste(n: Any, h: Any, w: Any, c: Any) -> Any:
        return inverse[
            order("inverse", a=h % _TILE, b=w % _TILE, p=(n * rows + h // _TILE) * columns + w // _TILE, c=c)
        ]

    rule = f"conv2d_{layout}_winograd"
    cached: dict[str, Any] = {"meta_schedule.write_cache_level": [2]}
    input_tile = stage("input_tile", "input_tile", tiles | {"c": ci}, cut, schedule_rule="None")
    data_pack = stage("data_pack", "packed", tiles | {"c": ci}, pack, schedule_rule=f"{rule}_data_pack")
    bgemm = stage("bgemm", "packed", tiles | {"c": co}, multiply, **cached)
    inverse = stage(
        "inverse", "inverse", tiles | {"a": _TILE, "b": _TILE, "c": co}, unpack, schedule_rule=f"{rule}_inverse"
    )
    result = stage("conv2d_winograd", "image", {"n": batch, "h": out_h, "w": out_w, "c": co}, paste)
    return te.create_prim_func([data, weight, result]).with_attr(LAYOUT_FREE, [1])


nhwc = partial(_winograd, "nhwc", batch=1, h=14, w=14, ci=128, co=128, padding=0)
nchw = partial(_winograd, "nchw", batch=1, h=56, w=56, ci=64, co=64, padding=1)
