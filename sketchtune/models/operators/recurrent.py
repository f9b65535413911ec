"""Recurrent layers. The inputs of all steps are multiplied at once, and a scan then goes through the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from sketchtune.errors import Error
from sketchtune.language import te
from sketchtune.language.value import as_tuple
from sketchtune.models.dims import Mismatch
from sketchtune.models.operators.elementwise import expm1, hard_sigmoid, leaky_relu, softplus
from sketchtune.models.operators.indexing import within
from sketchtune.models.operators.operands import InlineTensor, Operand, filled, placeholder, stage, widened
from sketchtune.models.operators.registry import operator

# Each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (lambda x, alpha: te.Select(x < 0, expm1(x) * alpha, x), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: leaky_relu(x, alpha=alpha), (0.01,)),
    "relu": (lambda x: te.max(x, 0), ()),
    "scaledtanh": (lambda x, alpha, beta: te.tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (te.sigmoid, ()),
    "softplus": (softplus, ()),
    "softsign": (lambda x: x / (1.0 + abs(x)), ()),
    "tanh": (te.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: te.Select(x > alpha, x, 0), (1.0,)),
}

At: TypeAlias = tuple[Any, ...]  # a step from 1 up, a row of the batch, and a unit


@dataclass(frozen=True)
class Direction:
    """What a cell is written with, for one direction of a layer."""

    number: int
    shape: tuple[Any, ...]  # of a state: one more than the steps, the batch, and the units
    projected: Callable[[At, int], Any]  # a gate's product with the step's input, and that product's bias
    weights: Operand
    biases: Operand
    activations: Sequence[Callable[[Any], Any]]
    clip: float | None

    def recurrent(self, vector: Callable[[At], Any], gates: range) -> Callable[[At, int], Any]:
        """Multiply a vector of each step by the recurrent weights of some gates, in one stage, and add their biases."""
        units = self.shape[2]
        k, first = te.reduce_axis((0, units), "k"), gates.start * units
        product = stage(
            "recurrent",
            (*self.shape[:2], len(gates) * units),
            lambda at: te.sum(vector((*at[:2], k)) * self.weights[self.number, first + at[2], k], k),
        )

        def element(at: At, gate: int) -> Any:
            column = gate * units + at[2]
            return product[*at[:2], column - first] + self.biases[self.number, self.weights.shape[1] + column]

        return element

    def activated(self, which: int, x: Any) -> Any:
        return self.activations[which](x if self.clip is None else te.min(te.max(x, -self.clip), self.clip))


Before: TypeAlias = Callable[[At], Any]  # a state, as the step before left it
Cell: TypeAlias = Callable[..., Callable[[At], Sequence[Any]]]  # from a `Direction` and `Before`s to the new states


@operator("RNN")
def rnn(
    x: Operand,
    weight: Operand,
    recurrent: Operand,
    bias: Operand | None = None,
    lengths: Operand | None = None,
    first: Operand | None = None,
    /,
    **settings: Any,
) -> Any:
    def cell(own: Direction, hidden: Before) -> Any:
        product = own.recurrent(hidden, range(1))
        return lambda at: [own.activated(0, own.projected(at, 0) + product(at, 0))]

    return _layer(cell, 1, ["Tanh"], x, weight, recurrent, bias, lengths, [first], **settings)


@operator("GRU")
def gru(
    x: Operand,
    weight: Operand,
    recurrent: Operand,
    bias: Operand | None = None,
    lengths: Operand | None = None,
    first: Operand | None = None,
    /,
    *,
    linear_before_reset: int = 0,
    **settings: Any,
) -> Any:
    """The gates are in the order update, reset, candidate."""

    def cell(own: Direction, hidden: Before) -> Any:
        def gate(at: At, number: int) -> Any:
            return own.activated(0, own.projected(at, number) + product(at, number))

        def new(at: At) -> list[Any]:
            carried = gate(at, 1) * product(at, 2) if linear_before_reset else later(at, 2)
            update, candidate = gate(at, 0), own.activated(1, own.projected(at, 2) + carried)
            return [(1.0 - update) * candidate + update * hidden(at)]

        product = own.recurrent(hidden, range(3 if linear_before_reset else 2))
        later = own.recurrent(stage("reset", own.shape, lambda at: gate(at, 1) * hidden(at)).__getitem__, range(2, 3))
        return new

    return _layer(cell, 3, ["Sigmoid", "Tanh"], x, weight, recurrent, bias, lengths, [first], **settings)


@operator("LSTM")
def lstm(
    x: Operand,
    weight: Operand,
    recurrent: Operand,
    bias: Operand | None = None,
    lengths: Operand | None = None,
    first: Operand | None = None,
    first_memory: Operand | None = None,
    peepholes: Operand | None = None,
    /,
    *,
    input_forget: int = 0,
    **settings: Any,
) -> Any:
    """The gates are in the order input, output, forget, candidate."""

    def cell(own: Direction, hidden: Before, memory: Before) -> Any:
        def gate(at: At, number: int, seen: Any) -> Any:
            total = own.projected(at, number) + product(at, number)
            if peepholes is not None:
                total += widened(peepholes)[own.number, number * own.shape[2] + at[2]] * seen
            return own.activated(0, total)

        def remembered(at: At) -> Any:
            taken, candidate = gate(at, 0, memory(at)), own.activated(1, own.projected(at, 3) + product(at, 3))
            return (1.0 - taken if input_forget else gate(at, 2, memory(at))) * memory(at) + taken * candidate

        product = own.recurrent(hidden, range(4))
        new = stage("memory", own.shape, remembered)
        return lambda at: [gate(at, 1, new[at]) * own.activations[2](new[at]), new[at]]

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    return _layer(cell, 4, defaults, x, weight, recurrent, bias, lengths, [first, first_memory], **settings)


def _layer(
    cell: Cell,
    gates: int,
    default_activations: list[str],
    x: Operand,
    weight: Operand,
    recurrent: Operand,
    bias: Operand | None,
    lengths: Operand | None,
    firsts: Sequence[Operand | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> Any:
    """Return the hidden state of every step, and the last of each state. A row keeps its states past its length."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    source = _batch_second(widened(x), layout)
    (steps, batch, depth), count, units, dtype = (
        source.shape,
        len(backwards),
        hidden_size or recurrent.shape[2],
        source.dtype,
    )
    biases = filled((count, 2 * gates * units), 0, dtype) if bias is None else widened(bias)
    starts = [
        filled((count, batch, units), 0, dtype) if s is None else _batch_second(widened(s), layout) for s in firsts
    ]
    shapes = [(count, gates * units, depth), (count, gates * units, units), (count, 2 * gates * units), (batch,)]
    for given, shape in zip(
        (weight, recurrent, biases, lengths, *starts), shapes + [(count, batch, units)] * len(starts)
    ):
        if given is not None and given.shape != shape:
            raise Mismatch(f"an input of shape {given.shape} must have the shape {shape}", *zip(given.shape, shape))
    functions = _activations(activations or default_activations * count, activation_alpha, activation_beta)

    def is_live(time: Any, row: Any) -> Any:
        return te.all() if lengths is None else time < lengths[row]

    def scanned(number: int) -> tuple[Any, ...]:
        def time_of(step: Any) -> Any:
            return steps - step if backwards[number] else step - 1

        def projected(at: At, gate: int) -> Any:
            column = gate * units + at[2]
            return products[time_of(at[0]), at[1], column] + biases[number, column]

        def update(which: int) -> Any:
            return stage(
                "state", shape, lambda at: te.Select(is_live(time_of(at[0]), at[1]), new(at)[which], befores[which](at))
            )

        k, shape, each = te.reduce_axis((0, depth), "k"), (steps + 1, batch, units), len(default_activations)
        products = stage(
            "projected",
            (steps, batch, gates * units),
            lambda at: te.sum(source[*at[:2], k] * widened(weight)[number, at[2], k], k),
        )
        states = [placeholder(shape, dtype, "state") for _ in starts]
        befores = list(map(_before, states))
        own = Direction(number, shape, projected, widened(recurrent), biases, functions[number * each :], clip)
        new, inits = cell(own, *befores), [_initial(start, number) for start in starts]
        return as_tuple(te.scan(inits, list(map(update, range(len(states)))), states, name="states"))

    results = list(map(scanned, range(count)))

    def of_direction(number: Any, element: Callable[[int], Any]) -> Any:
        return te.if_then_else(number == 0, element(0), element(count - 1)).astype(x.dtype)

    def hidden(at: tuple[Any, ...]) -> Any:
        time, number, row, unit = (at[1], at[2], at[0], at[3]) if layout else at
        value = of_direction(number, lambda n: results[n][0][steps - time if backwards[n] else time + 1, row, unit])
        return value if lengths is None else within(lengths[row], steps + 1, te.Select(is_live(time, row), value, 0))

    def last(which: int) -> Any:
        def element(at: tuple[Any, ...]) -> Any:
            number, row, unit = (at[1], at[0], at[2]) if layout else at
            value = of_direction(number, lambda n: results[n][which][steps, row, unit])
            return value if lengths is None else within(lengths[row], steps + 1, te.Select(is_live(0, row), value, 0))

        return stage("last", (batch, count, units) if layout else (count, batch, units), element)

    shape = (batch, steps, count, units) if layout else (steps, count, batch, units)
    return stage("hidden", shape, hidden), *map(last, range(len(starts)))


def _before(state: Operand) -> Before:
    return lambda at: state[at[0] - 1, *at[1:]]


def _initial(start: Operand, number: int) -> Any:
    return stage("first", (1, *start.shape[1:]), lambda at: start[number, *at[1:]])


def _batch_second(x: Operand, layout: int) -> Operand:
    swapped = InlineTensor((x.shape[1], x.shape[0], x.shape[2]), x.dtype, lambda at: x[at[1], at[0], at[2]])
    return swapped if layout else x


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Callable[[Any], Any]]:
    """Return the functions of these names. Each that takes an alpha or a beta takes the next of those that are left."""

    def function(name: str) -> Callable[[Any], Any]:
        if name.lower() not in _ACTIVATIONS:
            raise Error(f"the activation {name!r} is not supported")
        formula, defaults = _ACTIVATIONS[name.lower()]
        numbers = [next(given, default) for given, default in zip(left, defaults)]
        return lambda x: formula(x, *numbers)

    left = iter(alphas), iter(betas)
    return list(map(function, names))
