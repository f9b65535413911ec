"""The formulas, each spelt as its user would first write it. Do not respell one to suit the tuner."""

from functools import partial

from sketchtune import te
from sketchtune.workloads import einsum

EPSILON = 1e-5  # added to a norm's mean square
GROUP = 32  # 4-bit weights that share a scale
SOFTENING = 0.01  # added to the squared distance of two bodies
HEAT_STEPS = 4
RESIZED = 720, 1280


def _axis(extent, name="k"):
    return te.reduce_axis((0, extent), name)


def _linear(x, weight, name):
    k = _axis(x.shape[1])
    return te.compute((x.shape[0], weight.shape[0]), lambda i, j: te.sum(x[i, k] * weight[j, k], k), name)


def swiglu(tokens, width=2048, hidden=5632):
    """A language model's feed-forward block: an RMS norm, a gated layer, a layer back down and the residual."""
    x, gain = te.placeholder((tokens, width), name="x"), te.placeholder((width,), name="gain")
    w_gate, w_up = (te.placeholder((hidden, width), name=name) for name in ("w_gate", "w_up"))
    w_down, k = te.placeholder((width, hidden), name="w_down"), _axis(width)
    squares = te.compute((tokens,), lambda i: te.sum(x[i, k] * x[i, k], k), "squares")
    normed = te.compute(x.shape, lambda i, j: x[i, j] * te.rsqrt(squares[i] / width + EPSILON) * gain[j], "normed")
    gate, up = _linear(normed, w_gate, "gate"), _linear(normed, w_up, "up")
    gated = te.compute(gate.shape, lambda i, j: gate[i, j] * te.sigmoid(gate[i, j]) * up[i, j], "gated")
    down = _linear(gated, w_down, "down")
    y = te.compute(x.shape, lambda i, j: x[i, j] + down[i, j], "y")
    return te.create_prim_func([x, gain, w_gate, w_up, w_down, y]).with_attr("layout_free_buffers", [2, 3, 4])


def q4(tokens, n=4096, width=4096):
    """A dense layer whose weights have 4 bits, two to a byte, with the even one in the low half."""
    x, packed = te.placeholder((tokens, width), name="x"), te.placeholder((n, width // 2), "uint8", "packed")
    scales = te.placeholder((n, width // GROUP), name="scales")

    def unpacked(j, k):
        nibble = (packed[j, k // 2].astype("int32") >> (k % 2 * 4)) & 15
        return (nibble - 8).astype("float32") * scales[j, k // GROUP]

    return te.create_prim_func([x, packed, scales, _linear(x, te.compute((n, width), unpacked, "weight"), "y")])


def gqa(kv_heads=8, group=4, dim=128, capacity=4096):
    """One step of decoding with grouped-query attention, over the first `length` places of a cache."""
    heads, length = kv_heads * group, te.var("length", "int32")
    query = te.placeholder((heads, dim), name="query")
    key, value = (te.placeholder((kv_heads, capacity, dim), name=name) for name in ("key", "value"))
    k, r = _axis(dim), _axis(capacity, "t")
    scores = te.compute((heads, capacity), lambda h, t: te.sum(query[h, k] * key[h // group, t, k], k), "scores")
    hidden = te.const(float("-inf"), "float32")
    masked = te.compute(
        scores.shape, lambda h, t: te.if_then_else(t < length, scores[h, t] * dim**-0.5, hidden), "masked"
    )
    top = te.compute((heads,), lambda h: te.max(masked[h, r], r), "top")
    weights = te.compute(scores.shape, lambda h, t: te.exp(masked[h, t] - top[h]), "weights")
    total = te.compute((heads,), lambda h: te.sum(weights[h, r], r), "total")
    mixed = te.compute(query.shape, lambda h, j: te.sum(weights[h, r] * value[h // group, r, j], r), "mixed")
    out = te.compute(query.shape, lambda h, j: mixed[h, j] / total[h], "out")
    return te.create_prim_func([query, key, value, length, out])


def rope(tokens=512, heads=32, dim=128):
    """Rotary position embedding, in which neighbouring elements are rotated as a pair."""
    x = te.placeholder((tokens, heads, dim), name="x")
    cos, sin = (te.placeholder((tokens, dim // 2), name=name) for name in ("cos", "sin"))

    def rotated(t, h, j):
        partner = te.if_then_else(j % 2 == 0, -x[t, h, j + 1], x[t, h, j - 1])
        return x[t, h, j] * cos[t, j // 2] + partner * sin[t, j // 2]

    return te.create_prim_func([x, cos, sin, te.compute(x.shape, rotated, "y")])


def conv_wgrad(batch=8, channels=64, side=28):
    """The gradient of a 3x3 convolution's weights."""
    image, grad = (te.placeholder((batch, channels, side, side), name=name) for name in ("image", "grad"))

    def bordered(n, c, y, x):
        return te.if_then_else(te.all(y >= 1, y <= side, x >= 1, x <= side), image[n, c, y - 1, x - 1], 0.0)

    padded = te.compute((batch, channels, side + 2, side + 2), bordered, "padded")
    n, y, x = _axis(batch, "n"), _axis(side, "y"), _axis(side, "x")

    def tap(o, c, dy, dx):
        return te.sum(grad[n, o, y, x] * padded[n, c, y + dy, x + dx], [n, y, x])

    return te.create_prim_func([image, grad, te.compute((channels, channels, 3, 3), tap, "dw")])


def layernorm_bwd(m=2048, n=768):
    """The gradients of a layer norm's input, gain and bias: two sums along rows, and two along columns."""
    dy, x = (te.placeholder((m, n), name=name) for name in ("dy", "x"))
    gain = te.placeholder((n,), name="gain")
    mean, rstd = (te.placeholder((m,), name=name) for name in ("mean", "rstd"))
    k, r = _axis(n), _axis(m, "r")
    normed = te.compute((m, n), lambda i, j: (x[i, j] - mean[i]) * rstd[i], "normed")
    shift = te.compute((m,), lambda i: te.sum(dy[i, k] * gain[k], k), "shift")
    slope = te.compute((m,), lambda i: te.sum(dy[i, k] * gain[k] * normed[i, k], k), "slope")
    dx = te.compute(
        (m, n), lambda i, j: rstd[i] * (dy[i, j] * gain[j] - (shift[i] + normed[i, j] * slope[i]) / n), "dx"
    )
    dgain = te.compute((n,), lambda j: te.sum(dy[r, j] * normed[r, j], r), "dgain")
    dbias = te.compute((n,), lambda j: te.sum(dy[r, j], r), "dbias")
    return te.create_prim_func([dy, x, gain, mean, rstd, dx, dgain, dbias])


def cross_entropy(m=128, classes=32000):
    """The mean loss of rows of logits."""
    logits, labels = te.placeholder((m, classes), name="logits"), te.placeholder((m,), "int64", "labels")
    k, r = _axis(classes), _axis(m, "r")
    top = te.compute((m,), lambda i: te.max(logits[i, k], k), "top")
    total = te.compute((m,), lambda i: te.sum(te.exp(logits[i, k] - top[i]), k), "total")
    loss = te.compute((), lambda: te.sum((te.log(total[r]) + top[r] - logits[r, labels[r]]) / m, r), "loss")
    return te.create_prim_func([logits, labels, loss])


def kmeans(n=16384, clusters=256, dim=64):
    """The index of the centre that is nearest to each point."""
    argmin = te.comm_reducer(
        lambda best, new: tuple(te.Select(best[1] <= new[1], kept, taken) for kept, taken in zip(best, new)),
        lambda index, value: (te.const(-1, index), te.max_value(value)),
    )
    points, centres = te.placeholder((n, dim), name="points"), te.placeholder((clusters, dim), name="centres")
    k, r = _axis(dim), _axis(clusters, "r")

    def squared(i, j):
        return te.sum((points[i, k] - centres[j, k]) * (points[i, k] - centres[j, k]), k)

    distance = te.compute((n, clusters), squared, "distance")
    nearest, _ = te.compute((n,), lambda i: argmin((r, distance[i, r]), axis=r), "nearest")
    return te.create_prim_func([points, centres, nearest])


def nbody(n=4096):
    """The acceleration of each body by the gravity of all."""
    place, mass, r = te.placeholder((n, 3), name="place"), te.placeholder((n,), name="mass"), _axis(n, "j")

    def inverse_distance(i, j):
        return te.rsqrt(sum((place[j, c] - place[i, c]) * (place[j, c] - place[i, c]) for c in range(3)) + SOFTENING)

    def pull(i, c):
        return te.sum(mass[r] * inverse[i, r] * inverse[i, r] * inverse[i, r] * (place[r, c] - place[i, c]), r)

    inverse = te.compute((n, n), inverse_distance, "inverse")
    return te.create_prim_func([place, mass, te.compute((n, 3), pull, "acceleration")])


def _heat_step(u, name):
    last = u.shape[0] - 1

    def element(i, j, k):
        inside = te.all(i > 0, i < last, j > 0, j < last, k > 0, k < last)
        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
        return te.if_then_else(inside, 0.4 * u[i, j, k] + 0.1 * around, u[i, j, k])

    return te.compute(u.shape, element, name)


def heat3d(side=160):
    """Several time steps of the heat equation in float64, with a fixed border."""
    first = grid = te.placeholder((side,) * 3, "float64", "grid")
    for step in range(HEAT_STEPS):
        grid = _heat_step(grid, f"step{step}")
    return te.create_prim_func([first, grid])


def minplus(n=512):
    """The product of two matrices of path lengths."""
    a, b, k = te.placeholder((n, n), name="a"), te.placeholder((n, n), name="b"), _axis(n)
    return te.create_prim_func([a, b, te.compute((n, n), lambda i, j: te.min(a[i, k] + b[k, j], k), "c")])


def complex_matmul(n=384):
    """A product of complex matrices, whose last axis has the real and the imaginary part."""
    a, b, k = te.placeholder((n, n, 2), name="a"), te.placeholder((n, n, 2), name="b"), _axis(n)

    def element(i, j, part):
        real = a[i, k, 0] * b[k, j, 0] - a[i, k, 1] * b[k, j, 1]
        imaginary = a[i, k, 0] * b[k, j, 1] + a[i, k, 1] * b[k, j, 0]
        return te.sum(te.if_then_else(part == 0, real, imaginary), k)

    return te.create_prim_func([a, b, te.compute((n, n, 2), element, "c")])


def embedding_bag(rows=500000, dim=64, bags=2048, size=40):
    """The sum of the rows of a table that each bag names."""
    table, chosen = te.placeholder((rows, dim), name="table"), te.placeholder((bags, size), "int64", "chosen")
    k = _axis(size)
    sums = te.compute((bags, dim), lambda b, j: te.sum(table[chosen[b, k], j], k), "sums")
    return te.create_prim_func([table, chosen, sums])


def resize_u8(before=(1080, 1920), after=RESIZED):
    """Bilinear scaling of an RGB image of bytes."""
    image = te.placeholder((*before, 3), "uint8", "image")

    def source(index, dim):
        """The two pixels between which an output's centre falls, and the weight of the second."""
        centre = (index.astype("float32") + 0.5) * (before[dim] / after[dim]) - 0.5
        first = te.floor(centre).astype("int32")
        return first, te.min(first + 1, before[dim] - 1), centre - te.floor(centre)

    def pixel(y, x, c):
        (top, bottom, down), (left, right, across) = source(y, 0), source(x, 1)
        upper, lower = (
            image[row, left, c].astype("float32") * (1 - across) + image[row, right, c].astype("float32") * across
            for row in (top, bottom)
        )
        return (upper * (1 - down) + lower * down + 0.5).astype("uint8")

    return te.create_prim_func([image, te.compute((*after, 3), pixel, "resized")])


def sobel(at):
    """The slope along the second offset of the 3x3 window `at(dy, dx)`, for bytes that stand for 0 to 1."""
    return (at(0, 2) - at(0, 0) + 2 * (at(1, 2) - at(1, 0)) + at(2, 2) - at(2, 0)) * (1 / 2040)


def box(at):
    return sum(at(dy, dx) for dy in range(3) for dx in range(3))


def corner_response(xx, yy, xy):
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


def harris(h=1080, w=1920):
    """Harris's corner detector, on a grey image of bytes."""
    image = te.placeholder((h + 4, w + 4), "uint8", "image")
    gx = te.compute((h + 2, w + 2), lambda y, x: sobel(lambda a, b: image[y + a, x + b].astype("float32")), "gx")
    gy = te.compute((h + 2, w + 2), lambda y, x: sobel(lambda a, b: image[y + b, x + a].astype("float32")), "gy")

    def moment(p, q, name):
        return te.compute((h, w), lambda y, x: box(lambda a, b: p[y + a, x + b] * q[y + a, x + b]), name)

    xx, yy, xy = moment(gx, gx, "xx"), moment(gy, gy, "yy"), moment(gx, gy, "xy")
    response = te.compute((h, w), lambda y, x: corner_response(xx[y, x], yy[y, x], xy[y, x]), "response")
    return te.create_prim_func([image, response])


SUBSCRIPTS = {
    "bmm4": "bik,bkj->bij",  # many tiny matrices
    "ccsd": "imae,mbej->ijab",  # a term of coupled-cluster theory
    "einsum3": "bi,oij,bj->bo",  # a bilinear layer
    "einsum_chain": "ij,jk,kl->il",
}
FORMULAS = {
    "swiglu_1": partial(swiglu, 1),
    "swiglu_16": partial(swiglu, 16),
    "q4_1": partial(q4, 1),
    "q4_8": partial(q4, 8),
    "gqa_4096_of_4096": gqa,
    "rope": rope,
    "conv_wgrad": conv_wgrad,
    "layernorm_bwd": layernorm_bwd,
    "cross_entropy": cross_entropy,
    "kmeans": kmeans,
    "nbody": nbody,
    "heat3d": heat3d,
    "minplus": minplus,
    "bmm4": partial(einsum, SUBSCRIPTS["bmm4"], (65536, 4, 4), (65536, 4, 4)),
    "ccsd": partial(einsum, SUBSCRIPTS["ccsd"], (12, 12, 48, 48), (12, 48, 48, 12), dtype="float64"),
    "einsum3": partial(einsum, SUBSCRIPTS["einsum3"], (256, 64), (64, 64, 64), (256, 64)),
    "einsum_chain": partial(einsum, SUBSCRIPTS["einsum_chain"], *[(256, 256)] * 3),
    "complex_matmul": complex_matmul,
    "embedding_bag": embedding_bag,
    "resize_u8": resize_u8,
    "harris": harris,
}
