"""Matrix products, and what is like them."""

from sketchtune import PrimFunc, te
from training.draw import ACTIVATIONS, Draw, axis, mapped

# The reduction, and the term of two elements.
SEMIRINGS = (
    (te.max, lambda a, b: a + b),
    (te.min, lambda a, b: a + b),
    (te.max, lambda a, b: a * b),
    (te.max, te.min),
    (te.sum, lambda a, b: te.abs(a - b)),
    (te.sum, lambda a, b: (a - b) * (a - b)),
    (te.sum, te.min),
)


def _matrix(draw: Draw, name: str, batch, rows: int, columns: int, transposed: bool, **options):
    """A new input, as a function of (batch indices, row, column) whichever way it is stored."""
    order = -1 if transposed else 1
    tensor = draw.input([*batch, *(rows, columns)[::order]], name, **options)
    return lambda b, i, j: tensor[*b[: len(batch)], *(i, j)[::order]]


def _product(draw: Draw, batch, m: int, n: int, k: int, reduce=te.sum, term=lambda a, b: a * b, dtypes=(None, None)):
    constant = not batch and draw.chance(0.45)
    a = _matrix(draw, "A", batch, m, k, draw.chance(0.2), dtype=dtypes[0])
    b = _matrix(draw, "B", batch, k, n, draw.chance(0.5), dtype=dtypes[1], constant=constant)
    r = axis(k)
    return te.compute((*batch, m, n), lambda *i: reduce(term(a(i, i[-2], r), b(i, r, i[-1])), r), "C")


def matmul(draw: Draw) -> PrimFunc:
    return draw.program("matmul", draw.epilogue(_product(draw, (), *(draw.size(24, 1536) for _ in "mnk"))))


def thin_matmul(draw: Draw) -> PrimFunc:
    sizes = draw.shuffled([draw.count(2, 20), draw.size(48, 4096), draw.size(48, 4096)])
    return draw.program("thin_matmul", draw.epilogue(_product(draw, (), *sizes)))


def batched_matmul(draw: Draw) -> PrimFunc:
    batch = draw.one_of([draw.size(2, 2048)], [draw.count(2, 8), draw.count(2, 16)])
    return draw.program("batched_matmul", _product(draw, batch, *(draw.size(3, 256) for _ in "mnk")))


def integer_matmul(draw: Draw) -> PrimFunc:
    def term(a, b):
        return a.astype("int32") * b.astype("int32")

    dtypes = draw.one_of(("uint8", "int8"), ("int8", "int8"), ("int16", "int16"))
    sizes = (draw.size(8, 1024) for _ in "mnk")
    return draw.program("integer_matmul", _product(draw, (), *sizes, term=term, dtypes=dtypes))


def semiring(draw: Draw) -> PrimFunc:
    sizes = (draw.size(12, 768) for _ in "mnk")
    return draw.program("semiring", _product(draw, (), *sizes, *draw.one_of(*SEMIRINGS)))


def matvec(draw: Draw) -> PrimFunc:
    m, k = draw.size(16, 8192), draw.size(16, 8192)
    batch = [draw.count(2, 64)] if draw.chance(0.25) else []
    x, r = draw.input([*batch, k], "x"), axis(k)
    a = _matrix(draw, "A", batch, m, k, draw.chance(0.4), constant=not batch and draw.chance(0.4))
    y = te.compute((*batch, m), lambda *i: te.sum(a(i, i[-1], r) * x[*i[:-1], r], r), "y")
    return draw.program("matvec", draw.epilogue(y))


def contraction(draw: Draw) -> PrimFunc:
    """Two tensors whose axes are in any order. Each axis is of one of them, of both, or summed."""
    batch, left, right, summed = (
        names[: draw.rng.randint(least, len(names))] for names, least in (("b", 0), ("ij", 1), ("pq", 1), ("kl", 1))
    )
    sizes = {name: draw.size(3, 96) for name in batch + left + right + summed}
    of_a, of_b, kept = (draw.shuffled(batch + names) for names in (left + summed, right + summed, left + right))
    a, b = (draw.input([sizes[each] for each in own], name) for own, name in ((of_a, "A"), (of_b, "B")))
    axes = {name: axis(sizes[name], name) for name in summed}

    def element(*indices):
        at = dict(zip(kept, indices)) | axes
        return te.sum(a[[at[each] for each in of_a]] * b[[at[each] for each in of_b]], list(axes.values()))

    return draw.program("contraction", te.compute([sizes[each] for each in kept], element, "C"))


def _dense(draw: Draw, x: te.Tensor, n: int, name: str, constant: bool) -> te.Tensor:
    m, k = x.shape
    w, r = draw.input((n, k), f"{name}_weight", constant=constant), axis(k)
    return te.compute((m, n), lambda i, j: te.sum(x[i, r] * w[j, r], r), name)


def perceptron(draw: Draw) -> PrimFunc:
    """Two dense layers, with an activation or a gate between them."""
    m, width, hidden, constant = draw.size(1, 512), draw.size(16, 512), draw.size(32, 1024), draw.chance(0.7)
    x = draw.input((m, width), "x")
    inner = mapped("activated", draw.one_of(*ACTIVATIONS), _dense(draw, x, hidden, "up", constant))
    if draw.chance(0.3):
        inner = mapped("gated", lambda a, b: a * b, inner, _dense(draw, x, hidden, "gate", constant))
    return draw.program("perceptron", _dense(draw, inner, width, "down", constant))


def attention(draw: Draw) -> PrimFunc:
    """Scores, a softmax or an activation of them, and their product with values."""
    heads, keys, dim = draw.count(1, 16), draw.size(24, 1024), draw.size(16, 128)
    queries = draw.one_of(keys, keys, draw.size(1, 256))
    q = draw.input((heads, queries, dim), "query")
    k, v = (draw.input((heads, keys, dim), name) for name in ("key", "value"))
    c, t = axis(dim, "c"), axis(keys, "t")
    scores = te.compute((heads, queries, keys), lambda h, i, j: te.sum(q[h, i, c] * k[h, j, c], c), "scores")

    def mixed(weights):
        return te.compute(q.shape, lambda h, i, d: te.sum(weights[h, i, t] * v[h, t, d], t), "mixed")

    if draw.chance(0.2):
        return draw.program("attention", mixed(mapped("weights", draw.one_of(*ACTIVATIONS), scores)))
    causal = queries == keys and draw.chance(0.4)

    def logit(h, i, j):
        scaled = scores[h, i, j] * dim**-0.5
        return te.if_then_else(j <= i, scaled, -te.infinity(draw.dtype)) if causal else scaled

    logits = te.compute(scores.shape, logit, "logits")
    top = te.compute((heads, queries), lambda h, i: te.max(logits[h, i, t], t), "top")
    powers = te.compute(scores.shape, lambda h, i, j: te.exp(logits[h, i, j] - top[h, i]), "powers")
    total = te.compute((heads, queries), lambda h, i: te.sum(powers[h, i, t], t), "total")

    def normalized(tensor):
        return te.compute(tensor.shape, lambda h, i, j: tensor[h, i, j] / total[h, i], "normalized")

    return draw.program("attention", mixed(normalized(powers)) if draw.chance(0.5) else normalized(mixed(powers)))
