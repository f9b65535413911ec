"""For each formula, its inputs and the calls that its user would otherwise make.

Each function here takes random arrays for the formula's inputs: floats are normal, and integers use their whole type.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from onnx import helper

from benchmarks import with_onnx
from benchmarks.operators import with_numba
from benchmarks.operators.formulas import EPSILON, GROUP, RESIZED, SUBSCRIPTS, box, corner_response, sobel
from benchmarks.operators.loops import FILLED, TOP

TOLERANCE = 1e-4  # of the largest value: well above float32's rounding in these sums, and far below one term


class Contest(NamedTuple):
    inputs: Sequence
    peers: Mapping[str, Callable[[], object]]  # the first gives the expected result
    judged_by: Callable[[np.ndarray], np.ndarray] = np.asarray  # what must agree, where several results are right
    tolerance: float = TOLERANCE


def _eager(function, *arrays):
    return {"PyTorch": partial(function, *map(torch.from_numpy, arrays))}


def _compiled(function, *arrays):
    return {"torch.compile": partial(torch.compile(function, dynamic=False), *map(torch.from_numpy, arrays))}


def _pytorch(function, *arrays):
    return _eager(function, *arrays) | _compiled(function, *arrays)


def swiglu(x, gain, *weights):
    def in_torch(x, gain, w_gate, w_up, w_down):
        normed = F.rms_norm(x, gain.shape, gain, EPSILON)
        return x + F.linear(F.silu(F.linear(normed, w_gate)) * F.linear(normed, w_up), w_down)

    def in_numpy(x, gain, w_gate, w_up, w_down):
        normed = x / np.sqrt(np.mean(x * x, 1, keepdims=True) + EPSILON) * gain
        gate = normed @ w_gate.T
        return x + (gate / (1 + np.exp(-gate)) * (normed @ w_up.T)) @ w_down.T

    inputs = x, gain, *(weight * 0.02 for weight in weights)
    return Contest(inputs, _pytorch(in_torch, *inputs) | {"NumPy": partial(in_numpy, *inputs)})


def q4(x, packed, scales):
    """NumPy gets the weights as float32. ONNX Runtime keeps their 4 bits, and computes in float32 too."""
    (n, _), (_, k), scales = packed.shape, x.shape, scales * 0.01
    nibbles = np.dstack([packed & 15, packed >> 4]).reshape(n, k)
    weight = (nibbles.astype(np.float32) - 8) * scales.repeat(GROUP, 1)
    form = {"K": k, "N": n, "bits": 4, "block_size": GROUP, "accuracy_level": 1}
    node = helper.make_node("MatMulNBits", ["x", "packed", "scales"], ["y"], domain="com.microsoft", **form)
    constants = {"packed": packed.reshape(n, k // GROUP, -1), "scales": scales.ravel()}
    in_onnx = with_onnx.call_of([node], {"x": x}, constants, torch.get_num_threads())
    return Contest((x, packed, scales), {"NumPy": lambda: x @ weight.T, "ONNX Runtime": in_onnx})


def gqa(query, key, value, _, length=None):
    kv_heads, capacity, dim = key.shape
    length = length or capacity

    def by_steps(q, k, v):
        return (torch.softmax(q.view(kv_heads, -1, dim) @ k[:, :length].mT * dim**-0.5, -1) @ v[:, :length]).view(
            q.shape
        )

    def fused(q, k, v):
        return F.scaled_dot_product_attention(
            q.view(1, kv_heads, -1, dim), k[None, :, :length], v[None, :, :length]
        ).reshape(q.shape)

    peers = _eager(by_steps, query, key, value) | {"PyTorch, fused": _eager(fused, query, key, value)["PyTorch"]}
    return Contest((query, key, value, length), peers)


def rope(x, angles, _):
    def by_pairs(x, cos, sin):
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

    inputs = x, np.cos(angles), np.sin(angles)
    numbers = torch.from_numpy(x.view(np.complex64))
    turns = torch.complex(*map(torch.from_numpy, inputs[1:]))[:, None]
    as_complex = {"PyTorch, complex": lambda: torch.view_as_real(numbers * turns).flatten(-2)}
    return Contest(inputs, _pytorch(by_pairs, *inputs) | as_complex)


def conv_wgrad(image, grad):
    def in_torch(image, grad):
        return torch.nn.grad.conv2d_weight(image, (grad.shape[1], image.shape[1], 3, 3), grad, padding=1)

    return Contest((image, grad), _eager(in_torch, image, grad))


def layernorm_bwd(dy, x, gain, *_):
    def in_torch(dy, x, gain, mean, rstd):
        statistics = mean[:, None], rstd[:, None]
        return torch.ops.aten.native_layer_norm_backward(dy, x, gain.shape, *statistics, gain, gain, [True] * 3)

    inputs = dy, x, gain, x.mean(1), (x.var(1) + EPSILON) ** -0.5
    return Contest(inputs, _pytorch(in_torch, *inputs))


def cross_entropy(logits, labels):
    inputs = logits, labels % logits.shape[1]
    return Contest(inputs, _pytorch(lambda logits, labels: F.cross_entropy(logits, labels), *inputs))


def kmeans(points, centres):
    """The peers expand the square, to use a matrix product. That rounds otherwise, so a near tie may go either way."""

    def in_torch(points, centres):
        return torch.addmm((centres * centres).sum(1), points, centres.T, alpha=-2).argmin(1)

    def in_numpy():
        return ((centres * centres).sum(1) - 2 * points @ centres.T).argmin(1)

    peers = _pytorch(in_torch, points, centres) | {"NumPy": in_numpy}
    return Contest((points, centres), peers, lambda nearest: np.square(points - centres[nearest]).sum(1))


def nbody(place, mass):
    inputs = place, np.abs(mass)
    return Contest(inputs, {"Numba": partial(with_numba.nbody, *inputs)})


def heat3d(grid):
    return Contest((grid,), {"Numba": partial(with_numba.heat3d, grid, grid.copy(), grid.copy())})


def minplus(a, b):
    in_torch = _compiled(lambda a, b: (a[:, :, None] + b).amin(1), a, b)
    return Contest((a, b), {"Numba": partial(with_numba.minplus, a, b)} | in_torch)


def bmm4(a, b):
    return Contest((a, b), _eager(torch.bmm, a, b) | {"Numba": partial(with_numba.bmm4, a, b)})


def einsum(subscripts, *operands):
    in_numpy = partial(np.einsum, subscripts, *operands, optimize=True)
    return Contest(operands, {"NumPy": in_numpy} | _eager(partial(torch.einsum, subscripts), *operands))


def complex_matmul(a, b):
    left, right = (parts.view(np.complex64).squeeze(-1) for parts in (a, b))
    return Contest((a, b), {"NumPy": lambda: (left @ right)[..., None].view(np.float32)})


def embedding_bag(table, chosen):
    inputs = table, chosen % len(table)
    return Contest(inputs, _eager(lambda table, chosen: F.embedding_bag(chosen, table, mode="sum"), *inputs))


def resize_u8(image):
    """PyTorch rounds to bytes between its two passes, so a result may differ by one."""

    def in_torch(image):
        return F.interpolate(image[None].permute(0, 3, 1, 2), RESIZED, mode="bilinear")[0].permute(1, 2, 0)

    return Contest((image,), _pytorch(in_torch, image), tolerance=1.5 / 255)


def harris(image):
    def windows(tensor):
        h, w = tensor.shape
        return lambda dy, dx: tensor[dy : dy + h - 2, dx : dx + w - 2]

    def in_torch(image):
        at = windows(image.float())
        gx, gy = sobel(at), sobel(lambda dy, dx: at(dx, dy))
        return corner_response(*(box(windows(product)) for product in (gx * gx, gy * gy, gx * gy)))

    return Contest((image,), _pytorch(in_torch, image))


def spmm(starts, columns, values, dense):
    rows, count = len(dense), len(values)
    inputs = np.int32([0, *np.sort(starts[2:] % count), count]), columns % rows, values, dense
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        sparse = torch.sparse_csr_tensor(*map(torch.from_numpy, inputs[:3]), (rows, rows), check_invariants=False)
    in_torch = partial(torch.matmul, sparse, torch.from_numpy(dense))
    return Contest(inputs, {"Numba": partial(with_numba.spmm, *inputs), "PyTorch": in_torch})


def matmul_plain_loops(a, b):
    return Contest((a, b), {"NumPy": partial(np.matmul, a, b)} | _eager(torch.matmul, a, b))


def topk(x):
    return Contest((x,), _eager(lambda x: x.topk(TOP).values, x) | {"Numba": partial(with_numba.topk, x, TOP)})


def cumsum(x):
    return Contest((x,), _eager(lambda x: x.cumsum(1), x) | {"Numba": partial(with_numba.cumsum, x)})


def histogram(x):
    return Contest((x,), _eager(torch.bincount, x) | {"Numba": partial(with_numba.histogram, x)}, tolerance=0)


def argmax_vocab(logits):
    peers = {"NumPy": partial(np.argmax, logits, 1)} | _pytorch(lambda logits: logits.argmax(1), logits)
    return Contest((logits,), peers, tolerance=0)


def selective_scan(u, dt, a, b, c):
    def in_torch(u, dt, a, b, c):
        state, steps = torch.zeros_like(a), []
        for t in range(len(u)):
            state = torch.exp(dt[t, :, None] * a) * state + (dt[t] * u[t])[:, None] * b[t]
            steps.append(state @ c[t])
        return torch.stack(steps)

    inputs = u, np.abs(dt) * np.float32(0.1), -np.abs(a), b, c
    return Contest(inputs, _eager(in_torch, *inputs) | {"Numba": partial(with_numba.selective_scan, *inputs)})


CONTESTS = {
    "gqa_300_of_4096": partial(gqa, length=FILLED),
    "cumsum_plain_loops": cumsum,
    **{each.__name__: each for each in (spmm, matmul_plain_loops, topk, cumsum, histogram)},
    **{each.__name__: each for each in (argmax_vocab, selective_scan)},
    "swiglu_1": swiglu,
    "swiglu_16": swiglu,
    "q4_1": q4,
    "q4_8": q4,
    "gqa_4096_of_4096": gqa,
    **{name: partial(einsum, SUBSCRIPTS[name]) for name in ("ccsd", "einsum3", "einsum_chain")},
    **{each.__name__: each for each in (rope, conv_wgrad, layernorm_bwd, cross_entropy, kmeans, nbody, heat3d)},
    **{each.__name__: each for each in (minplus, bmm4, complex_matmul, embedding_bag, resize_u8, harris)},
}
