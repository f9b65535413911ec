"""Products of half floats with quantised weights, as a user would write them and as NumPy computes them."""

import numpy as np

from sketchtune import te

GROUP = 32  # weights that share a scale
STORAGE = {  # the type of a word, the bits of a weight, and whether the words run along the outputs in memory
    "int8": ("int8", 8, False),
    "int8_by_columns": ("int8", 8, True),
    "int4": ("uint8", 4, False),
    "int4_in_words": ("int32", 4, True),
}


def _level(word, k, storage):
    """The whole number that a word holds for the term k."""
    dtype, bits, _ = STORAGE[storage]
    count = np.dtype(dtype).itemsize * 8 // bits
    return word if count == 1 else ((word >> (k % count * bits)) & 15) - 8


def program(m, n, k, storage, dtype="float16", group=GROUP):
    """`[m, k]` by the transpose of `[n, k]` weights, each a small integer times its group's scale."""
    word, bits, by_columns = STORAGE[storage]
    count, step = np.dtype(word).itemsize * 8 // bits, -1 if by_columns else 1
    x, words = te.placeholder((m, k), dtype, "X"), te.placeholder((n, k // count)[::step], word, "words")
    scales, r = te.placeholder((n, k // group), dtype, "scales"), te.reduce_axis((0, k), "r")

    def weight(j, t):
        return _level(words[(j, t // count)[::step]].astype("int32"), t, storage).astype(dtype) * scales[j, t // group]

    w = te.compute((n, k), weight, "W")
    sums = te.compute((m, n), lambda i, j: te.sum(x[i, r].astype("float32") * w[j, r].astype("float32"), r), "sums")
    return te.create_prim_func([x, words, scales, te.compute((m, n), lambda i, j: sums[i, j].astype(dtype), "Y")])


def weights(words, scales, k, storage):
    """The `[n, k]` weights that these words and scales stand for."""
    words, t = (words.T if STORAGE[storage][2] else words).astype("int32"), np.arange(k)
    levels = _level(words[:, t * words.shape[1] // k], t, storage)
    return levels.astype(scales.dtype) * scales[:, t * scales.shape[1] // k]
