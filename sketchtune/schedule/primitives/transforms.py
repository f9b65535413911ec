"""The linear transforms of Winograd's algorithm: their matrices, and the statements that apply one to a tile."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import Index, Var
from sketchtune.ir.stmt import Body, For, LoopKind, Stmt, Store

# The channels that are transformed together: one of the widest vectors, and one cache line.
LANES = 16

Matrix = NDArray[np.float64]
Tile = Callable[[Index, Index, Index], Load]  # the element at a row, a column and a lane


def padded(channels: int) -> int:
    return -(-channels // LANES) * LANES


def matrices(points: Sequence[float], kernel: int) -> tuple[Matrix, ...]:
    """Return Winograd's matrices A, G and B for these interpolation points and infinity."""
    alpha = len(points) + 1

    def powers(count: int) -> Matrix:
        """The matrix that evaluates a polynomial of `count` coefficients at each point."""
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    def vanishing_except(point: float | None) -> Matrix:
        coefficients = polyfromroots([other for other in points if other != point])
        return np.pad(np.asarray(coefficients, np.float64), (0, alpha - len(coefficients)))

    scales = np.array([*(polyval(point, vanishing_except(point)) for point in points), 1.0])
    b = np.array([vanishing_except(point) for point in (*points, None)]).T
    return powers(alpha - kernel + 1), powers(kernel) / scales[:, None], b


def transform(sides: Sequence[Matrix], source: Tile, result: Tile) -> tuple[Buffer, Body]:
    """Return the statements for `result = left source right'`, and the buffer that holds the first product."""
    left, right = sides
    half, first = scratch("half", len(left), right.shape[1])

    def apply(matrix: Matrix, read: Callable[[Index], Load], write: Callable[[Index], Load]) -> list[Stmt]:
        values = [read(Index(position)) for position in range(matrix.shape[1])]
        return [assign(write(Index(position)), _combined(row, values)) for position, row in enumerate(matrix)]

    def column(j: Index, lane: Index) -> list[Stmt]:
        return apply(left, lambda i: source(i, j, lane), lambda i: first(i, j, lane))

    def row(i: Index, lane: Index) -> list[Stmt]:
        return apply(right, lambda j: first(i, j, lane), lambda j: result(i, j, lane))

    return half, (in_lanes([right.shape[1]], column), in_lanes([len(left)], row))


def _combined(factors: Matrix, values: Sequence[Expr]) -> Expr:
    """Return a linear combination. It starts with a factor of 1, so that each further term is one instruction."""
    pairs = sorted(((float(f), value) for f, value in zip(factors, values) if f), key=lambda pair: pair[0] != 1)
    terms = [(factor, value if abs(factor) == 1 else ops.op("mul", value, factor)) for factor, value in pairs]
    start = ops.op("neg", terms[0][1]) if terms[0][0] == -1 else terms[0][1]
    return reduce(lambda total, term: ops.op("sub" if term[0] == -1 else "add", total, term[1]), terms[1:], start)


def scratch(name: str, rows: int, columns: int) -> tuple[Buffer, Tile]:
    """Make a buffer for one tile of vectors."""
    buffer = Buffer(name, (rows, columns, LANES))
    return buffer, lambda *indices: Load(buffer, indices)


def assign(element: Load, value: ops.Operand) -> Store:
    return Store(element.buffer, element.indices, ops.cast(value, element.dtype))


def loops(extents: Sequence[int], body: Callable[..., Sequence[Stmt]], kind: LoopKind = "serial") -> Body:
    """Make a nest of new loops. `body` takes their indices."""
    variables = [Var("ijk"[depth], extent) for depth, extent in enumerate(extents)]
    stmts = tuple(body(*(var.index for var in variables)))
    for var in reversed(variables):
        stmts = (For(var, stmts, kind),)
    return stmts


def in_lanes(extents: Sequence[int], body: Callable[..., Sequence[Stmt]], kind: LoopKind = "unroll") -> Stmt:
    """Make loops around one vector loop. `body` takes their indices, and then the lane."""
    lane = Var("lane", LANES)
    return loops(extents, lambda *indices: [For(lane, tuple(body(*indices, lane.index)), "vectorized")], kind)[0]


def fold(name: str, values: Sequence[Expr]) -> Expr:
    """Combine values as a balanced tree, whose branches a processor runs side by side."""
    middle = len(values) // 2
    return ops.op(name, fold(name, values[:middle]), fold(name, values[middle:])) if middle else values[0]
