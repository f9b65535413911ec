"""Float32 products of dequantised factors, as a user would write them, with random operands and NumPy's result."""

from typing import NamedTuple

import numpy as np

from sketchtune import te


class Product(NamedTuple):
    """`[m, k]` by the transpose of `[n, k]` constant weights, which have a scale for each `block` of terms."""

    m: int | range
    n: int
    k: int
    activations: str  # "float32"; "int8", with a scale for each block; or "uint8", with one scale and zero point
    bits: int  # 8 for signed bytes, or fewer for unsigned fields of bytes
    block: int
    has_zero_points: bool = False  # one for each block; otherwise it is the middle of the levels

    def _shapes(self, m):
        blocks, own = self.k // self.block, {"int8": {"x_scales": ((m, self.k // self.block), "float32")}}
        own["uint8"] = {"x_scale": ((), "float32"), "x_zero": ((), "uint8")}
        weights = {"words": ((self.n, self.k * self.bits // 8), "int8" if self.bits == 8 else "uint8")}
        weights |= {"scales": ((self.n, blocks), "float32")}
        weights |= {"zeros": ((self.n, blocks), weights["words"][1])} if self.has_zero_points else {}
        return {"x": ((m, self.k), self.activations), **own.get(self.activations, {})}, weights

    def _activation(self, given, i, t):
        x = given["x"][i, t].astype("float32")
        if self.activations == "uint8":
            return (x - given["x_zero"][()].astype("float32")) * given["x_scale"][()]
        return x * given["x_scales"][i, t // self.block] if self.activations == "int8" else x

    def _weight(self, given, j, t):
        count = 8 // self.bits
        level = given["words"][j, t // count].astype("int32")
        level = level if count == 1 else (level >> (t % count * self.bits)) & ((1 << self.bits) - 1)
        if self.has_zero_points:
            level = level - given["zeros"][j, t // self.block].astype("int32")
        elif count > 1:
            level = level - (1 << self.bits - 1)
        return level.astype("float32") * given["scales"][j, t // self.block]

    def program(self):
        varying, weights = self._shapes(m := te.var("m"))
        given = {name: te.placeholder(*kind, name) for name, kind in (varying | weights).items()}
        a = te.compute((m, self.k), lambda i, t: self._activation(given, i, t), "A")
        w, r = te.compute((self.n, self.k), lambda j, t: self._weight(given, j, t), "W"), te.reduce_axis((0, self.k))
        y = te.compute((m, self.n), lambda i, j: te.sum(a[i, r] * w[j, r], r), "Y")
        func = te.create_prim_func([*given.values(), y]).specialize(m=self.m)
        return func.with_attr("layout_free_buffers", list(range(len(varying), len(given))))

    def operands(self, rng, m):
        """Return the arrays that vary, for so many rows, and the weights. Integers take any value of their type."""

        def array(shape, dtype):
            if dtype == "float32":
                return np.asarray(rng.standard_normal(shape, np.float32))
            return np.asarray(rng.integers(256, size=shape, dtype="uint8")).view(dtype)

        return [{name: array(*kind) for name, kind in side.items()} for side in self._shapes(m)]

    def expected(self, given, columns=slice(None)):
        """Return these columns of the result, and the sums of their terms' magnitudes."""
        t, i, j = np.arange(self.k), np.arange(len(given["x"]))[:, None], np.arange(self.n)[columns, None]
        a, w = np.float64(self._activation(given, i, t)), np.float64(self._weight(given, j, t))
        return a @ w.T, abs(a) @ abs(w).T
