"""The rule that finds a registered intrinsic in any sum of products, and leaves the tiling to the target.

Axes have the letters of `analysis/products.py`: "m" for rows, "n" for columns, "k" for the depth and "b" for a batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from sketchtune.analysis import products, stage
from sketchtune.ir.expr import Expr, Load
from sketchtune.ir.index import Digit
from sketchtune.ir.instructions import Operand, Pattern
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.intrinsics import patterns_for
from sketchtune.schedule.primitives.zero_points import OTHER_SIGN
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, ExprRV
from sketchtune.space import patterns
from sketchtune.space.branching import attempt, pass_over
from sketchtune.space.sketch import Rule
from sketchtune.target import Target


class Fit(NamedTuple):
    """A way for an intrinsic to compute a block."""

    name: str
    pattern: Pattern
    axes: Mapping[str, list[int]]  # for each letter, the positions of the block's axes
    extents: Mapping[str, int]  # and the product of their extents
    swapped: bool  # whether the intrinsic's A is the block's second factor
    dtypes: tuple[str, str]  # of the block's factors that become A and B; the intrinsic's own may be wider
    shifted: int | None = None  # A (0) or B (1), if that must first be given the other sign, by `shift`

    @property
    def useful(self) -> float:
        """The share of the intrinsic's multiplications that are not spent on padding."""
        sizes = self.pattern.sizes
        return prod(self.extents[x] / (-(-self.extents[x] // size) * size) for x, size in sizes.items())


class Copies(NamedTuple):
    a: BlockRV
    b: BlockRV
    c: BlockRV


Tiler = Callable[[Schedule, BlockRV, Sequence[Fit], Target], list[Schedule]]


def use_intrinsics(tiler: Tiler, shifts: bool = False) -> Rule:
    """The rule for a target's `tiler`, which is given the fits of a block that has any, and returns as a rule does.

    Only a tiler that `shifts` is given those that need it.
    """

    def tensorize(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
        at = sch.cursor(block)
        if not (patterns.is_plain_reduction(at) and at.definition.init and fits(at.definition, target)):
            return pass_over(sch, "it is no untouched sum of products that an intrinsic of the target fits")
        parted = sch
        if grouped := _grouped_axis(at.definition):
            with attempt(parted := sch.copy()):
                parted.split_axis(block, *grouped)
        found = [fit for fit in fits(parted.get(block).definition, target) if shifts or fit.shifted is None]
        before = parted.func
        results = tiler(parted, block, found, target) if found else [parted]
        return [sch if result.func is before else result for result in results]

    return tensorize


def _grouped_axis(definition: Definition) -> tuple[int, int] | None:
    """An axis of which a factor knows only the quotient by some size, as of a convolution's groups; and that size."""
    for position, axis in enumerate(definition.axes):
        for access in patterns.inputs(definition):
            match [atom for index in access.indices for atom, _ in index.terms if axis.var in atom.vars]:
                case [Digit(source, size, None)] if source == axis.var.index:
                    return position, size
    return None


def fits(definition: Definition, target: Target) -> list[Fit]:
    """Each intrinsic that the target has and that can compute the block, with either factor on either side."""
    store = stage.sole_store(definition)
    if not store or not (factors := products.factors(store)):
        return []
    output = Load(store.buffer, store.indices)
    return [
        fit for entry in patterns_for(target.features).items() for fit in _fits(*entry, definition, factors, output)
    ]


def _fits(name: str, pattern: Pattern, own: Definition, factors: tuple[Expr, Expr], c: Load) -> Iterator[Fit]:
    for swapped, (a, b) in enumerate((factors, factors[::-1])):
        wide = [(pattern.a.dtype, a.dtype), (pattern.b.dtype, b.dtype)]
        unfit = [side for side, pair in enumerate(wide) if not products.can_hold(pair[0], (a, b)[side])]
        if pattern.c.dtype != c.dtype or unfit[1:] or any(OTHER_SIGN.get(wide[n][1]) != wide[n][0] for n in unfit):
            continue
        letters = [products.axis_class(axis.var, a, b, c) for axis in own.axes]
        axes = {letter: [n for n, found in enumerate(letters) if found == letter] for letter in "bmnk"}
        extents = {letter: prod(own.axes[n].var.extent for n in found) for letter, found in axes.items()}
        if axes["k"] and prod(extents.values()) == patterns.size(own):
            yield Fit(name, pattern, axes, extents, bool(swapped), (a.dtype, b.dtype), *unfit)


def shift(sch: Schedule, block: BlockRV, fit: Fit) -> BlockRV:
    """Give the `shifted` factor the intrinsic's sign. Returns a new reduction, which is the tiler's to schedule."""
    return sch.shift_factor(block, int(fit.shifted != fit.swapped))


def layout(pattern: Pattern, operand: Operand) -> str:
    """The last dimensions of an operand's copy: the intrinsic's own, after those that it has no need of."""
    own = "bmk" if operand is pattern.a else "bnk" if operand is pattern.b else "bmn"
    return "".join(x for x in own if x not in operand.axes and (x != "b" or x in pattern.sizes)) + operand.axes


def pack(sch: Schedule, block: BlockRV, fit: Fit, multiples: Mapping[str, int | ExprRV]) -> Copies:
    """Make the block a product of copies that have the intrinsic's types and order of dimensions, but not its scopes.

    Its last loops are then the rows, the columns and the depth, each padded to its multiple. A batch comes just before
    them, as one loop, if the intrinsic has one. Axes that `fit.axes` leaves out stay as they are, in front.
    """
    letters = "bmnk" if "b" in fit.pattern.sizes else "mnk"
    layouts = [[letters.index(x) for x in layout(fit.pattern, operand)] for operand in fit.pattern.operands]
    step = -1 if fit.swapped else 1
    *inputs, output = sch.pack_operands(
        block,
        [fit.axes[letter] for letter in letters],
        [multiples.get(letter, fit.pattern.size(letter)) for letter in letters],
        layouts=[*layouts[:2][::step], layouts[2]],
        dtypes=[fit.pattern.a.dtype, fit.pattern.b.dtype][::step],
    )
    a, b = inputs[::step]
    return Copies(a, b, output)


def fuse_epilogue(sch: Schedule, copy: BlockRV) -> None:
    """Merge element-wise consumers into the copy of the sums, one after the other, up to a planner's."""
    while len(consumers := sch.get_consumers(copy)) == 1:
        if patterns.PLANNED in sch.get(consumers[0]).definition.attrs:
            return
        with attempt(sch):
            sch.reverse_compute_inline(consumers[0], producer=copy)
        if sch.has(consumers[0]):
            return
