"""The random choices that make one program."""

import math
import random
from dataclasses import replace

from sketchtune import PrimFunc, te

# Most sizes of real programs are multiples of a vector's length. The rest leave tails, which a model must know too.
MULTIPLES = {32: 3, 16: 2, 8: 2, 4: 1, 1: 2}
DTYPES = {"float32": 15, "float64": 1}

ACTIVATIONS = (
    lambda x: te.max(x, 0),
    lambda x: te.min(te.max(x, 0), 6),
    lambda x: te.if_then_else(x > 0, x, x * 0.1),
    lambda x: x * te.sigmoid(x),
    lambda x: 0.5 * x * (1 + te.erf(x * 0.5**0.5)),
    te.tanh,
)


def axis(extent: int, name: str = "k"):
    return te.reduce_axis((0, extent), name)


class Draw:
    """Draws sizes and options, and keeps the inputs of the program that is being written."""

    def __init__(self, rng: random.Random, scale: int = 1) -> None:
        self.rng, self.scale = rng, scale
        self.dtype = self.weighted(DTYPES)
        self._inputs: list[te.Tensor] = []
        self._constants: list[int] = []

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def one_of(self, *options):
        return self.rng.choice(options)

    def weighted(self, weights: dict):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def shuffled(self, items) -> list:
        return self.rng.sample(list(items), len(items))

    def count(self, least: int, most: int) -> int:
        """A whole number whose logarithm is uniform."""
        return min(int(math.exp(self.rng.uniform(math.log(least), math.log(most + 1)))), most)

    def size(self, least: int, most: int) -> int:
        """A `count` that is most often rounded to a multiple of a power of two, and may be `scale` times as large."""
        size, multiple = self.count(least, most * self.scale), self.weighted(MULTIPLES)
        return size if size < multiple else round(size / multiple) * multiple

    def input(self, shape, name: str, dtype: str | None = None, constant: bool = False) -> te.Tensor:
        """A new input. A kernel may choose the layout of a `constant` one."""
        if constant:
            self._constants.append(len(self._inputs))
        self._inputs.append(te.placeholder(tuple(shape), dtype or self.dtype, name))
        return self._inputs[-1]

    def epilogue(self, tensor: te.Tensor, channels: int = -1) -> te.Tensor:
        """Half of the time `tensor`, and else some of a bias along `channels`, a residual and an activation."""
        if self.chance(0.5):
            return tensor
        if self.chance(0.8):
            tensor = _biased(tensor, self.input([tensor.shape[channels]], "bias", tensor.dtype), channels)
        if self.chance(0.25):
            tensor = mapped("summed", lambda x, y: x + y, tensor, self.input(tensor.shape, "residual", tensor.dtype))
        return mapped("activated", self.one_of(*ACTIVATIONS), tensor) if self.chance(0.8) else tensor

    def program(self, name: str, *outputs: te.Tensor) -> PrimFunc:
        """The program that computes `outputs` from all the inputs drawn."""
        func = replace(te.create_prim_func([*self._inputs, *outputs]), name=name)
        return func.with_attr("layout_free_buffers", self._constants) if self._constants else func


def mapped(name: str, function, *tensors: te.Tensor) -> te.Tensor:
    """`function` of the elements of tensors of one shape."""
    return te.compute(tensors[0].shape, lambda *i: function(*(tensor[i] for tensor in tensors)), name)


def _biased(tensor: te.Tensor, bias: te.Tensor, channels: int) -> te.Tensor:
    return te.compute(tensor.shape, lambda *i: tensor[i] + bias[i[channels]], "biased")
