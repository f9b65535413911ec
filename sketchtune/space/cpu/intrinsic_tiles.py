"""Tiling a product around an intrinsic: a register tile of them, on packed operands, in blocks for the caches."""

from collections.abc import Callable, Sequence
from math import lcm

from sketchtune.analysis import products, quantised, stage
from sketchtune.analysis.access import writes
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.nest import Nest
from sketchtune.ir import ops
from sketchtune.ir.index import Digit, Var
from sketchtune.ir.instructions import INSTRUCTIONS, Pattern
from sketchtune.ir.stmt import Block, Definition
from sketchtune.language.value import Value
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import Cursor, refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.schedule.variants import shares_weights
from sketchtune.space import intrinsics, patterns
from sketchtune.space.branching import attempt
from sketchtune.space.cpu import lanes, neighbours, padding, panels
from sketchtune.space.cpu.intrinsic_plans import IntrinsicLayout, Layouts, Product, loads
from sketchtune.space.cpu.nests import Stage
from sketchtune.space.cpu.partials import usual_count
from sketchtune.space.intrinsics import Fit
from sketchtune.space.planning import Choose, Member, claim
from sketchtune.space.strides import pad_crowded_rows
from sketchtune.target import Target

KIND = "intrinsic"
MIN_INLINED_RUN = 16  # of elements that share the tests of a padding, for those to cost less than a padded copy
MAX_STRETCHES = 64  # of a copy that are written out; each takes some milliseconds to build
MIN_USEFUL = 1 / 8  # a product that is mostly padding is left alone
MIN_REUSE = 4  # of an operand that has to be copied; with less, the copy takes longer than the plain product
SUMMED_VECTORS = 4  # of a shifted factor's correction


def tile_around(sch: Schedule, block: BlockRV, fits: Sequence[Fit], target: Target) -> list[Schedule]:
    """A sketch for each way to fit. The block is also left to the other rules, unless an instruction suits it well."""
    definition, constants = sch.get(block).definition, constant_buffers(sch.func)
    copied = [access for access in patterns.inputs(definition) if access.buffer not in constants]
    reuse = min((patterns.reuse(definition, access) for access in copied), default=patterns.MIN_REUSE)
    results, suits = list[Schedule](), False
    for fit in _worth_planning(_keeping_weights(sch, block, [fit for fit in fits if fit.useful >= MIN_USEFUL])):
        if fit.name not in INSTRUCTIONS or reuse >= MIN_REUSE:
            results.append(own := sch.copy())
            others = {own.find(pad): "pad" for pad in padding.pads(own, block)}
            others |= {other: role for other, role in neighbours.roles(own, block).items() if role == "epilogue"}
            others |= {own.find(other): "scaling" for other in _scaling(own.cursor(block), fit)}
            claim(own, KIND, {block: [fit.name, int(fit.swapped)]} | others)
            suits |= fit.name in INSTRUCTIONS and reuse >= patterns.MIN_REUSE and fit.useful > 1 / 2
    return results if suits and not stage.zero_factor(definition) else [*results, sch]  # those skip terms that are 0


def _scaling(at: Cursor, fit: Fit) -> list[Block]:
    """The block's only consumer, if that sums its results over batch axes, as it does those of blocks with scales."""
    match finding.consumers(at):
        case [only] if fit.name in INSTRUCTIONS and patterns.is_plain_reduction(refind(at.root, only)):
            summed = _summed_axes(at.definition, only.definition)
            is_temporary = writes(at.definition)[0] in at.scope.definition.allocs
            return [only] if is_temporary and summed and set(summed) <= set(fit.axes["b"]) else []
    return []


def _summed_axes(product: Definition, consumer: Definition) -> list[int]:
    """The positions of a product's axes that its consumer reduces, if those come last and it reads in order."""
    found = {access.indices for access in patterns.inputs(consumer) if access.buffer in writes(product)}
    read, written = (tuple(axis.var.index for axis in own.axes[: len(consumer.axes)]) for own in (consumer, product))
    kinds = [axis.reduce for axis in consumer.axes]
    is_plain = found == {read} and stage.element(product) == written and kinds == sorted(kinds)
    return [position for position, reduces in enumerate(kinds) if reduces and is_plain]


class IntrinsicPlanner:
    def __init__(self, members: list[Member], sch: Schedule, target: Target) -> None:
        ((self._block, role),) = (member for member in members if isinstance(member.role, list))
        self._members, definition = members, self._block.definition
        fit = next(fit for fit in intrinsics.fits(definition, target) if [fit.name, fit.swapped] == role)
        blocks = [n for other, role in members if role == "scaling" for n in _summed_axes(definition, other.definition)]
        self._product = product = Product(definition, fit, constant_buffers(sch.func), target, blocks)
        # All variants of a program with ranges read one copy of the weights, so no size may change their panels.
        is_shared = shares_weights(sch.func)
        self._layouts = Layouts(product, has_one_width=is_shared and product.is_constant[1])
        self.is_portable = fit.name in INSTRUCTIONS
        self._fields = product.fields(is_shared or product.fit.extents["m"] < patterns.MIN_REUSE)
        pads = [Stage.of(block.definition, sch.func.buffers, target) for block, role in members if role == "pad"]
        self._pads = [pad.over([var.extent for var in pad.axes], (), 0, {}) for pad in pads]

    def plan(self, choose: Choose) -> IntrinsicLayout:
        return self._layouts.choose(choose)

    def nests(self, plan: IntrinsicLayout) -> list[Nest]:
        return [*self._layouts.nests(plan), *self._pads]

    def apply(self, sch: Schedule, plan: IntrinsicLayout) -> None:
        for block, role in self._members:
            if isinstance(role, str):  # These are inlined, or stay plain stages.
                sch.unannotate(sch.find(block), patterns.PLANNED)
        has_epilogue = any(role == "epilogue" for _, role in self._members)
        _tile(sch, sch.find(self._block), self._product, plan, has_epilogue, self._fields)


def _keeping_weights(sch: Schedule, block: BlockRV, fits: list[Fit]) -> list[Fit]:
    """Only the fits whose B is the weights, if there are such and these must stay packed, or serve other variants."""
    factors, constants = products.factors(stage.sole_store(sch.get(block).definition)), constant_buffers(sch.func)
    assert factors
    return [
        fit
        for fit in fits
        if constants.issuperset(ops.loaded(b := factors[not fit.swapped]))
        and (shares_weights(sch.func) or 0 < quantised.field_bits(b) < 8 or _scaling(sch.cursor(block), fit))
    ] or fits


def _worth_planning(fits: Sequence[Fit]) -> list[Fit]:
    """Users' intrinsics, and for each side of the product the instruction that does the most at once."""

    def merit(fit: Fit) -> tuple[float, ...]:
        shifted = [] if fit.shifted is None else [fit.extents["nm"[fit.shifted]]]  # how many sums correct it
        work = fit.pattern.size("n") * fit.pattern.size("k") * fit.useful
        return work, not fit.name.startswith("pmaddwd"), -sum(shifted)

    sides = ([fit for fit in fits if fit.name in INSTRUCTIONS and fit.swapped == side] for side in (False, True))
    return [max(side, key=merit) for side in sides if side] + [fit for fit in fits if fit.name not in INSTRUCTIONS]


def _tile(
    sch: Schedule, block: BlockRV, product: Product, plan: IntrinsicLayout, has_epilogue: bool, fields: int
) -> None:
    fit, target = product.fit, product.target
    pattern, along_columns = fit.pattern, product.run(product.b, fit.axes["n"]) > 1
    _place_pads(sch, block, product)
    if fit.shifted is not None:
        _sum_in_vectors(sch, intrinsics.shift(sch, block, fit), target)
    multiples = {"m": plan.rows * pattern.size("m"), "n": plan.vectors * pattern.size("n")}
    copies = intrinsics.pack(sch, block, fit, multiples)
    for pad in [sch.find(pad) for copy in copies[:2] for pad in padding.pads(sch, copy)]:
        if patterns.TILED not in sch.get(pad).definition.attrs:
            sch.compute_inline(pad)
    for consumer in sch.get_consumers(copies.c)[:1] if has_epilogue else ():
        with attempt(sch):
            sch.reverse_compute_inline(consumer, producer=copies.c)

    *kept, m, n, k = sch.get_loops(block)
    blocks = [kept.pop() for _ in product.blocks][::-1]
    within: dict[str, LoopRV] = {}
    if "b" in pattern.sizes:
        kept[-1], within["b"] = sch.split(kept[-1], [None, pattern.size("b")])
    row_block, strip, row, within["m"] = sch.split(m, [None, plan.strips, plan.rows, pattern.size("m")])
    column_block, tile, vector, within["n"] = sch.split(n, [None, plan.tiles, plan.vectors, pattern.size("n")])
    terms, within["k"] = sch.split(k, [None, pattern.size("k")])
    words, field = sch.split(terms, [None, fields]) if fields > 1 else (terms, None)
    steps = [words, field] if field else [words]
    inner = [within.pop(letter) for letter in pattern.sizes]
    sch.reorder(*kept, column_block, row_block, strip, tile, *blocks, *steps, row, vector, *within.values(), *inner)

    if blocks:
        _scale_blocks(sch, copies.c, tile, blocks[-1], product, multiples["n"])
    else:
        sch.reverse_compute_at(copies.c, tile, preserve_unit_loops=True)
    for copy, loop, is_ahead in zip(copies, (strip, row_block), plan.ahead):
        if not is_ahead:
            sch.compute_at(copy, loop, preserve_unit_loops=True)
    for writer, operand in zip((copies.a, copies.b, block), pattern.operands):
        if operand.scope != "global":
            sch.set_scope(writer, 0, operand.scope)
    _in_rows(sch, copies.a, pattern)
    if field:
        packing = sch.pack_bits(copies.b, 0, len(sch.get(copies.b).bindings) - 1, pattern.b.dtype, pattern.size("k"))
        _in_panels(sch, packing, pattern, multiples["n"], along_columns, bool(blocks))
        sch.compute_at(copies.b, field, preserve_unit_loops=True)
        _unpack_in_registers(sch, copies.b, pattern, multiples["n"])
        sch.unroll(field)
    else:
        _in_panels(sch, copies.b, pattern, multiples["n"], along_columns, bool(blocks))

    sch.unroll(row)
    sch.unroll(vector)
    # Given several steps at once, LLVM regroups their integer additions, and spills the sums.
    sch.annotate(words, "pragma_auto_unroll_max_step", 0)
    sch.decompose_reduction(block, words)
    sch.annotate(whole := sch.blockize(inner[0]), patterns.TILED, "SSRS")
    sch.tensorize(whole, fit.name)


def _scale_blocks(sch: Schedule, copy: BlockRV, tile: LoopRV, block: LoopRV, product: Product, width: int) -> None:
    """Add each block's sums to the tile's results as soon as they are complete, with weights' scales from panels."""
    (scaling,) = sch.get_consumers(copy)
    sch.compute_inline(copy)
    epilogue = [other for other, role in neighbours.roles(sch, scaling).items() if role == "epilogue"]
    sch.reverse_compute_at(scaling, block, preserve_unit_loops=True)
    definition, constants = sch.get(scaling).definition, constant_buffers(sch.func)
    column = definition.axes[product.fit.axes["n"][0]].var
    for buffer, packing in panels.packable(definition, column, constants).items():
        if buffer in constants and column in packing.dims:
            panels.pack(sch, scaling, buffer, packing.panels({column: width}), packing.order)
    sch.annotate(scaling, patterns.TILED, "SRS")
    own = patterns.own_loops(sch, scaling)
    sch.reorder(*patterns.with_role(sch, own, "reduce"), *(spatial := patterns.with_role(sch, own, "spatial")))
    for loop in spatial[:-1]:
        sch.unroll(loop)
    for other in epilogue:
        with attempt(sch):
            sch.reverse_compute_at(other, tile, preserve_unit_loops=True)


def _unpack_in_registers(sch: Schedule, copy: BlockRV, pattern: Pattern, width: int) -> None:
    """Make one step's B from one field of its words, with a vector for each intrinsic."""
    *_, column, term = sch.get_loops(copy)
    vector, lane = sch.split(column, [None, pattern.size("n")])
    sch.transform_layout(copy, ("write", 0), _panel_map(pattern, width, False))
    sch.unroll(vector)
    sch.vectorize(sch.fuse(lane, term))


def _place_pads(sch: Schedule, block: BlockRV, product: Product) -> None:
    """Mark the paddings that are made whole. The others go into the copy of A, where a test serves many elements."""
    last = product.vars[product.fit.axes["k"][-1]]
    for pad in padding.pads(sch, block):
        found = [load for load in loads(product.a) if load.buffer in writes(pad.definition)]
        tested = {var for access in patterns.inputs(pad.definition) for fact in access.facts for var in fact.vars}
        is_free = pad.definition.axes[-1].var not in tested and product.run(product.a, product.fit.axes["k"]) > 1
        if not (found and is_free and last.extent >= MIN_INLINED_RUN):
            sch.annotate(sch.find(pad), patterns.TILED, "S")  # so that no later rule moves it


def _sum_in_vectors(sch: Schedule, block: BlockRV, target: Target) -> None:
    """Schedule the sums that correct a shifted factor, since the rules visit only the program's own blocks."""
    definition, loops = sch.get(block).definition, sch.get_loops(block)
    spatial, reducing = (patterns.with_role(sch, loops, role) for role in ("spatial", "reduce"))
    if lanes.runs_along_memory(definition, target):
        sch.annotate(block, lanes.LANES, [usual_count(definition, target), 1, 0])
    elif spatial:
        width = min(SUMMED_VECTORS * patterns.lanes(definition, target), sch.get(spatial[-1]).extent)
        outer, inner = sch.split(spatial[-1], [None, width])
        sch.reorder(outer, *reducing, inner)
    sch.annotate(block, patterns.TILED, "SRS")


def _in_rows(sch: Schedule, copy: BlockRV, pattern: Pattern) -> None:
    """A keeps its rows, from which the tile broadcasts. They are copied one stretch of memory at a time."""
    if not pattern.a.axes.endswith("k"):
        return
    definition = sch.get(copy).definition
    depth = writes(definition)[0].shape[-1]
    pad_crowded_rows(sch, copy)
    if steps := _divisors(definition, definition.axes[-1].var):
        run, loop = min(steps), sch.get_loops(copy)[-1]
        # Short stretches are written out, which settles where each starts, and where the padding does.
        periods = [n for n in (depth, *steps) if run % MIN_INLINED_RUN and n <= MAX_STRETCHES * run]
        stretches, _ = sch.split(loop, [None, run])
        if periods:
            sch.unroll(sch.split(stretches, [None, -(-max(periods) // run)])[1])


def _divisors(copy: Definition, axis: Var) -> set[int]:
    """The steps of a fused axis at which a copy moves on to another row of its source."""
    indices = [index for access in patterns.inputs(copy) for index in (patterns.offset(access), *access.facts)]
    digits = [atom for index in indices for atom, _ in index.terms if isinstance(atom, Digit) and axis in atom.vars]
    return {digit.divisor * n for digit in digits for n in (1, digit.modulus or 1)} - {1}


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


def _in_panels(
    sch: Schedule, copy: BlockRV, pattern: Pattern, width: int, along_columns: bool, in_blocks: bool
) -> None:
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
