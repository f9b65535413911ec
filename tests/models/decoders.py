"""Small models with state, and onnx's evaluator with that state handed to it at each call."""

import numpy as np

from harness.onnx_cases import by_reference
from tests.models.graphs import Built

CACHE = {"keys": "all_keys", "values": "all_values"}


def decoder(folder, batch=range(1, 4), most=12, longest=8):
    """Attention of four heads on a cache of two, spelt as PyTorch's exporters do."""
    caches = "".join(
        f"""{n}0 = MatMul(x, w{n})  {n}1 = Reshape({n}0, apart)  {n}2 = Transpose <perm = [0, 2, 1, 3]> ({n}1)
        all_{name} = Concat <axis = 2> ({name}, {n}2)
        {n}3 = Unsqueeze(all_{name}, two)  {n}4 = Expand({n}3, twice)  {n}5 = Reshape({n}4, heads)
        """
        for n, name in zip("kv", CACHE)
    )
    text = f"""g (int64[batch, length] ids, float[batch, "past + length"] mask,
                  float[batch, 2, past, 4] keys, float[batch, 2, past, 4] values) => (y, all_keys, all_values) {{
        x = Gather(table, ids)
        {caches}
        q0 = MatMul(x, wq)  q1 = Reshape(q0, apart)  q2 = Transpose <perm = [0, 2, 1, 3]> (q1)  q = Mul(q2, half)
        k6 = Transpose <perm = [0, 1, 3, 2]> (k5)  k = Mul(k6, half)
        s0 = MatMul(q, k)  low = Unsqueeze(mask, middle)  s = Add(s0, low)  p = Softmax(s)  m0 = MatMul(p, v5)
        m1 = Transpose <perm = [0, 2, 1, 3]> (m0)  y = Reshape(m1, together)
    }}"""
    shapes = {"batch": batch, "length": range(1, longest + 1), "past": range(most + 1)}
    weights = {"table": (5, 16), "wq": (16, 16), "wk": (16, 8), "wv": (16, 8), "half": np.float32(0.5)}
    sizes = {"apart": [0, 0, -1, 4], "heads": [0, 4, -1, 4], "together": [0, 0, 16], "twice": [1, 1, 2, 1, 1]}
    return Built(folder, text, shapes=shapes, state=CACHE, **weights, **sizes, two=[2], middle=[1, 2])


def recurrent(folder):
    """A recurrent layer, and a delay by one call. Its gather, which can fail, comes after the state is written."""
    text = """g (int64[2] id, float[2, 8] h, float[2, 8] late) => (y, next_h, next_late) {
        f = Cast <to = 1> (id)  x = Unsqueeze(f, one)  a = MatMul(h, w)  b = Add(a, x)  next_h = Tanh(b)
        next_late = Identity(h)  e = Gather(table, id)  c = Add(next_h, late)  y = Add(c, e)
    }"""
    return Built(folder, text, state={"h": "next_h", "late": "next_late"}, w=(8, 8), table=(5, 8), one=[1])


def tokens(length, past, batch=1, seed=0):
    rng = np.random.default_rng([seed, past])
    return {"ids": rng.integers(5, size=(batch, length)), "mask": rng.random((batch, past + length), np.float32)}


class Fed:
    def __init__(self, built, seed=0):
        self._built, self._seed, self._past, self._state = built, seed, 0, {}

    def check(self, run, *lengths, batch=1):
        """Compare calls of a `decoder` with so many tokens each."""
        self._state = self._state or dict.fromkeys(CACHE, np.zeros((batch, 2, 0, 4), "float32"))
        for length in lengths:
            self.compare(run, tokens(length, self._past, batch, self._seed))
            self._past += length

    def compare(self, run, inputs):
        state = self._state or dict.fromkeys(self._built.state, np.zeros((2, 8), "float32"))
        expected = by_reference(self._built.path, inputs | state)
        self._state = {old: expected[new] for old, new in self._built.state.items()}
        np.testing.assert_allclose(run(inputs)["y"], expected["y"], atol=1e-5, rtol=1e-4, strict=True)
