"""Each built-in workload as a NumPy formula that shares no code with it, and small awkward sizes to try it at.

for name, sizes in CASES:
    func = workloads.get(name, **sizes)
    inputs, expected = example(name, **sizes)
"""

import math

import numpy as np

from sketchtune import workloads

_IMAGE = {"batch": 2, "h": 9, "w": 7}
SMALL = {
    "GMM": [{"batch": 2, "m": 5, "n": 7, "k": 11}, {"m": 1, "n": 17, "k": 1}],
    "C1D": [{"batch": 2, "length": 13, "ci": 3, "co": 5}, {"length": 11, "ci": 4, "co": 6, "dilation": 2, "groups": 2}],
    "C2D": [
        {**_IMAGE, "co": 5, "kernel": 3, "padding": 1},
        {**_IMAGE, "co": 17, "kernel": 1, "stride": 1, "padding": 0},
    ],
    "C3D": [{"d": 5, "h": 7, "w": 6, "ci": 2, "co": 3, "kernel": 3, "padding": 1}],
    "CAP": [{"h": 5, "w": 7, "ci": 3, "co": 5, "capsule": 2}],
    "DEP": [{**_IMAGE, "c": 5}, {**_IMAGE, "c": 3, "stride": 2, "dilation": 2, "factor": 2}],
    "DIL": [{**_IMAGE, "co": 5, "kernel": 3, "padding": 2}],
    "GRP": [{**_IMAGE, "ci": 6, "co": 9, "groups": 3}],
    "T2D": [
        {"batch": 2, "h": 3, "w": 5, "ci": 3, "co": 5},
        {"h": 3, "w": 2, "ci": 2, "co": 3, "kernel": 5, "stride": 3, "padding": 0},
        {"h": 5, "w": 4, "ci": 2, "co": 3, "kernel": 2, "stride": 3, "padding": 3},
        {"h": 3, "w": 4, "ci": 2, "co": 3, "kernel": 3, "stride": 1},
    ],
    "NRM": [{"batch": 3, "m": 7, "n": 13}],
    "SFM": [{"m": 5, "n": 19}],
    "CBR": [{**_IMAGE, "co": 5, "kernel": 3, "padding": 1}],
    "TBG": [{"batch": 2, "seq": 7, "heads": 3, "dim": 5}],
    "C2D_WIN_NHWC": [{**_IMAGE, "ci": 3, "co": 5}, {"h": 8, "w": 4, "ci": 2, "co": 3, "padding": 1}],
    "C2D_WIN_NCHW": [{**_IMAGE, "ci": 3, "co": 5}],
    "C2D_NCHW": [{**_IMAGE, "ci": 3, "co": 5}, {**_IMAGE, "ci": 2, "co": 9, "kernel": 1, "stride": 2, "padding": 0}],
    "DENSE": [{"m": 5, "n": 19, "k": 7}],
    "LNORM": [{"m": 5, "n": 19}],
    "ATT": [{"batch": 2, "heads": 3, "seq": 19, "dim": 5}, {"heads": 1, "seq": 1, "dim": 3}],
    "GEMV": [{"m": 7, "n": 37}],
    "POOL": [{**_IMAGE, "c": 5}, {**_IMAGE, "c": 3, "kernel": 2, "padding": 0}],
    "STENCIL": [{"h": 7, "w": 19}],
}
CASES = [(name, sizes) for name, table in SMALL.items() for sizes in table]


def example(name, seed=0, **sizes):
    """Random float32 inputs for a workload, and its output for them in float64."""
    rng = np.random.default_rng(seed)
    params = workloads.get(name, **sizes).params
    inputs = [rng.standard_normal(p.shape).astype("float32") for p in params if p.role == "input"]
    sizes = workloads.sizes(name) | sizes
    if name.startswith("C2D_WIN"):
        layout = name[-4:]
        weight = rng.standard_normal((3, 3, sizes["ci"], sizes["co"]))
        data = inputs[0] if layout == "NHWC" else inputs[0].transpose(0, 2, 3, 1)
        direct = convolution(data.astype("float64"), weight, stride=1, padding=sizes["padding"])
        inputs[1] = workloads.winograd_weights(weight, layout)
        return inputs, direct if layout == "NHWC" else direct.transpose(0, 3, 1, 2)
    return inputs, FORMULAS[name](*(array.astype("float64") for array in inputs), **sizes)


def taps(data, window, stride, padding, dilation=1, fill=0):
    """For each place in the window, the pixels that it meets."""
    padded = np.pad(
        data, [(padding * (1 <= dim <= len(window)),) * 2 for dim in range(data.ndim)], constant_values=fill
    )
    for place in np.ndindex(*window):
        ends = [size - (k - 1 - at) * dilation for size, k, at in zip(padded.shape[1:], window, place)]
        yield place, padded[:, *(slice(at * dilation, end, stride) for at, end in zip(place, ends))]


def convolution(data, weight, stride, padding, dilation=1, groups=1, **_):
    parts = zip(np.split(data, groups, -1), np.split(weight, groups, -1))
    return np.concatenate(
        [sum(x @ w[place] for place, x in taps(d, w.shape[:-2], stride, padding, dilation)) for d, w in parts], -1
    )


def capsule(data, weight, stride, padding, **_):
    found = taps(data, weight.shape[:2], stride, padding)
    return sum(np.einsum("nhwikc,kjco->nhwijo", x, weight[place]) for place, x in found)


def depthwise(data, weight, stride, padding, dilation, **_):
    found = taps(data, weight.shape[1:3], stride, padding, dilation)
    result = sum(x[..., None] * weight[:, *place].T for place, x in found)
    return result.reshape(*result.shape[:3], -1)


def transposed(data, weight, kernel, stride, padding, batch, h, w, co, **_):
    """Each pixel adds a whole window to the output, whose border is then cut off."""
    full = np.zeros((batch, (h - 1) * stride + kernel, (w - 1) * stride + kernel, co))
    for y, x in np.ndindex(kernel, kernel):
        full[:, y : y + h * stride : stride, x : x + w * stride : stride][:, :h, :w] += data @ weight[y, x]
    return full[:, padding : full.shape[1] - padding, padding : full.shape[2] - padding]


def softmax(a, **_):
    exp = np.exp(a - a.max(-1, keepdims=True))
    return exp / exp.sum(-1, keepdims=True)


def channels_first(data, weight, **sizes):
    return convolution(data.transpose(0, 2, 3, 1), weight.transpose(2, 3, 1, 0), **sizes).transpose(0, 3, 1, 2)


def dense(data, weight, bias, **_):
    x = data @ weight.T + bias
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def layer_norm(x, scale, shift, **_):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift


def attention(query, key, value, seq, dim, **_):
    return softmax(np.where(np.tri(seq, dtype=bool), query @ key.mT / math.sqrt(dim), -np.inf)) @ value


def max_pool(data, kernel, stride, padding, **_):
    return np.max([x for _, x in taps(data, (kernel, kernel), stride, padding, fill=-np.inf)], axis=0)


FORMULAS = {
    **dict.fromkeys(["C1D", "C2D", "C3D", "DIL", "GRP"], convolution),
    "GMM": lambda x, y, **_: x @ y,
    "CAP": capsule,
    "DEP": depthwise,
    "T2D": transposed,
    "NRM": lambda a, **_: np.linalg.norm(a, axis=(1, 2)),
    "SFM": softmax,
    "CBR": lambda x, y, bias, offset, scale, **s: np.maximum((convolution(x, y, **s) + bias) * scale + offset, 0),
    "TBG": lambda query, value, **_: np.einsum("bihd,bjhd->bhij", query, value),
    "C2D_NCHW": channels_first,
    "DENSE": dense,
    "LNORM": layer_norm,
    "ATT": attention,
    "GEMV": lambda a, x, **_: a @ x,
    "POOL": max_pool,
    "STENCIL": lambda image, **_: sum(x for _, x in taps(image[None], (3, 3), 1, 0))[0] / 9,
}

FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
