"""The stages that bring a product's operands into the order in which a tile of intrinsics reads them."""

from collections.abc import Callable
from math import lcm

from sketchtune.analysis.access import writes
from sketchtune.ir.index import Digit, Var
from sketchtune.ir.instructions import Pattern
from sketchtune.ir.stmt import Definition
from sketchtune.language.value import Value
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import intrinsics, patterns
from sketchtune.space.branching import attempt
from sketchtune.space.cpu import padding
from sketchtune.space.cpu.intrinsic_plans import Product, loads
from sketchtune.space.normal_form import TINY
from sketchtune.space.strides import pad_crowded_rows

MIN_INLINED_RUN = 16  # of elements that share the tests of a padding, for those to cost less than a padded copy
MAX_STRETCHES = 64  # of a copy that are written out; each takes some milliseconds to build
INTERLEAVED = 16  # pixels in a vector of a padded image with few channels


def place_pads(sch: Schedule, block: BlockRV, product: Product) -> None:
    """Mark the paddings that are made whole. The others go into the copy of A, where a test serves many elements."""
    last = product.vars[product.fit.axes["k"][-1]]
    for pad in padding.pads(sch, block):
        found = [load for load in loads(product.a) if load.buffer in writes(pad.definition)]
        tested = {var for access in patterns.inputs(pad.definition) for fact in access.facts for var in fact.vars}
        is_free = pad.definition.axes[-1].var not in tested and product.run(product.a, product.fit.axes["k"]) > 1
        if not (found and is_free and last.extent >= MIN_INLINED_RUN):
            sch.annotate(sch.find(pad), patterns.TILED, "S")  # so that no later rule moves it
            _interleave(sch, sch.find(pad))


def _interleave(sch: Schedule, pad: BlockRV) -> None:
    """Copy several pixels at once where each has only a few channels, which may come from planes of their own."""
    match sch.get_loops(pad):
        case [*_, pixel, channel] if sch.get(channel).extent <= TINY:
            with attempt(sch):
                sch.vectorize(sch.fuse(sch.split(pixel, [None, INTERLEAVED])[1], channel))


def in_rows(sch: Schedule, copy: BlockRV, pattern: Pattern) -> None:
    """A keeps its rows, from which the tile broadcasts. They are copied one stretch of memory at a time."""
    if not pattern.a.axes.endswith("k"):
        return
    definition = sch.get(copy).definition
    depth = writes(definition)[0].shape[-1]
    pad_crowded_rows(sch, copy)
    if steps := _divisors(definition, definition.axes[-1].var):
        run, loop = min(steps), sch.get_loops(copy)[-1]
        # The stretches are written out, which settles where each starts, and where the padding does.
        periods = [n for n in (depth, *steps) if n <= MAX_STRETCHES * run]
        stretches, _ = sch.split(loop, [None, run])
        if periods:
            sch.unroll(sch.split(stretches, [None, -(-max(periods) // run)])[1])


def _divisors(copy: Definition, axis: Var) -> set[int]:
    """The steps of a fused axis at which a copy moves on to another row of its source."""
    indices = [index for access in patterns.inputs(copy) for index in (patterns.offset(access), *access.facts)]
    digits = [atom for index in indices for atom, _ in index.terms if isinstance(atom, Digit) and axis in atom.vars]
    return {digit.divisor * n for digit in digits for n in (1, digit.modulus or 1)} - {1}


def in_panels(sch: Schedule, copy: BlockRV, pattern: Pattern, width: int, along_columns: bool, in_blocks: bool) -> None:
    letters = intrinsics.layout(pattern, pattern.b)
    loops = dict(zip(letters, sch.get_loops(copy)[-len(letters) :]))
    definition, together = sch.get(copy).definition, pattern.size("k")
    steps = _divisors(definition, definition.axes[letters.index("k") - len(letters)].var)
    sch.transform_layout(copy, ("write", 0), _panel_map(pattern, width, in_blocks))
    panel, column = sch.split(loops["n"], [None, width])
    # Where a lane's terms may come from different rows, a whole period is written out, or each lane would divide.
    count = lcm(together, *steps) // together if any(step % together for step in steps) else 1
    terms, written, term = sch.split(loops["k"], [None, count if count <= MAX_STRETCHES else 1, together])
    sch.reorder(*((terms, panel) if along_columns else (panel, terms)), written, column, term)
    sch.unroll(written)
    with attempt(sch):
        sch.vectorize(sch.fuse(column, term))


def _panel_map(pattern: Pattern, width: int, in_blocks: bool) -> Callable[..., list[Value]]:
    """B[n, k]  ->  B[n // width, k // 2, n % width // 8, n % 8, k % 2], in the order in which the tile reads it."""
    letters = intrinsics.layout(pattern, pattern.b)

    def in_panels(*indices: Value) -> list[Value]:
        kept, at = indices[: -len(letters)], dict(zip(letters, indices[-len(letters) :]))
        batch = [at["b"] // pattern.size("b")] if "b" in at else []
        outer = [at["n"] // width, *kept] if in_blocks else [*kept, *batch, at["n"] // width]
        steps = [at["k"] // pattern.size("k"), at["n"] % width // pattern.size("n")]
        return [*outer, *steps, *(at[letter] % pattern.size(letter) for letter in pattern.b.axes)]

    return in_panels


def unpack_in_registers(sch: Schedule, copy: BlockRV, pattern: Pattern, width: int) -> None:
    """Make one step's B from one field of its words, with a vector for each intrinsic."""
    *_, column, term = sch.get_loops(copy)
    vector, lane = sch.split(column, [None, pattern.size("n")])
    sch.transform_layout(copy, ("write", 0), _panel_map(pattern, width, False))
    sch.unroll(vector)
    sch.vectorize(sch.fuse(lane, term))
