"""Tiling a product around an intrinsic: a register tile of them, on packed operands, in blocks for the caches."""

from collections.abc import Sequence

from sketchtune.analysis import products, quantised, stage
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.nest import Nest
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.instructions import INSTRUCTIONS
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.schedule.variants import shares_weights
from sketchtune.space import intrinsics, patterns
from sketchtune.space.branching import attempt
from sketchtune.space.cpu import intrinsic_copies, lanes, neighbours, padding, scaled_blocks
from sketchtune.space.cpu.intrinsic_plans import IntrinsicLayout, Layouts, Product
from sketchtune.space.cpu.nests import Stage
from sketchtune.space.cpu.partials import usual_count
from sketchtune.space.intrinsics import Fit
from sketchtune.space.planning import Choose, Member, claim
from sketchtune.target import Target

KIND = "intrinsic"
MIN_USEFUL = 1 / 8  # a product that is mostly padding is left alone
MIN_REUSE = 4  # of an operand that has to be copied; with less, the copy takes longer than the plain product
SUMMED_VECTORS = 4  # of a shifted factor's correction


def tile_around(sch: Schedule, block: BlockRV, fits: Sequence[Fit], target: Target) -> list[Schedule]:
    """A sketch for each way to fit. The block is also left to the other rules, unless an instruction suits it well."""
    definition, weights = sch.get(block).definition, _weights(sch, block)
    copied = [access for access in patterns.inputs(definition) if access.buffer not in weights]
    reuse = min((patterns.reuse(definition, access) for access in copied), default=patterns.MIN_REUSE)
    results, suits = list[Schedule](), False
    for fit in _worth_planning(_keeping_weights(sch, block, [fit for fit in fits if fit.useful >= MIN_USEFUL])):
        if fit.name not in INSTRUCTIONS or reuse >= MIN_REUSE:
            results.append(own := sch.copy())
            others = {own.find(pad): "pad" for pad in padding.pads(own, block)}
            others |= {other: role for other, role in neighbours.roles(own, block).items() if role == "epilogue"}
            others |= {own.find(other): "scaling" for other in scaled_blocks.scaling_of(own.cursor(block), fit)}
            claim(own, KIND, {block: [fit.name, int(fit.swapped)]} | others)
            suits |= fit.name in INSTRUCTIONS and reuse >= patterns.MIN_REUSE and fit.useful > 1 / 2
    return results if suits and not stage.zero_factor(definition) else [*results, sch]  # those skip terms that are 0


class IntrinsicPlanner:
    def __init__(self, members: list[Member], sch: Schedule, target: Target) -> None:
        ((self._block, role),) = (member for member in members if isinstance(member.role, list))
        self._members, definition = members, self._block.definition
        fit = next(fit for fit in intrinsics.fits(definition, target) if [fit.name, fit.swapped] == role)
        scaling = next((other.definition for other, role in members if role == "scaling"), None)
        blocks = scaled_blocks.summed_axes(definition, scaling) if scaling else []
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


def _weights(sch: Schedule, block: BlockRV) -> set[Buffer]:
    """The buffers that no call has to copy: constants, and levels that lie in panels already."""
    factors = products.factors(stage.sole_store(sch.get(block).definition)) or ()
    return constant_buffers(sch.func).union(quantised.word_panels(*factors))


def _keeping_weights(sch: Schedule, block: BlockRV, fits: list[Fit]) -> list[Fit]:
    """Only the fits whose B is the weights, if there are such and these must stay packed, or serve other variants."""
    factors, weights = products.factors(stage.sole_store(sch.get(block).definition)), _weights(sch, block)
    assert factors

    def keeps(fit: Fit) -> bool:
        b, has_blocks = factors[not fit.swapped], bool(scaled_blocks.scaling_of(sch.cursor(block), fit))
        is_needed = has_blocks or shares_weights(sch.func) or 0 < quantised.field_bits(b) < 8
        return is_needed and weights.issuperset(ops.loaded(b))

    return list(filter(keeps, fits)) or fits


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
    intrinsic_copies.place_pads(sch, block, product)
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
    words, field = sch.split(terms, [None, fields]) if fields > 1 or product.panel else (terms, None)
    steps = [words, field] if field else [words]
    inner = [within.pop(letter) for letter in pattern.sizes]
    sch.reorder(*kept, column_block, row_block, strip, tile, *blocks, *steps, row, vector, *within.values(), *inner)

    if blocks:
        scaled_blocks.scale_in_tile(sch, copies.c, tile, blocks[-1], product, multiples["n"])
    else:
        sch.reverse_compute_at(copies.c, tile, preserve_unit_loops=True)
    for copy, loop, is_ahead in zip(copies, (strip, row_block), plan.ahead):
        if not is_ahead:
            sch.compute_at(copy, loop, preserve_unit_loops=True)
    for writer, operand in zip((copies.a, copies.b, block), pattern.operands):
        if operand.scope != "global":
            sch.set_scope(writer, 0, operand.scope)
    intrinsic_copies.in_rows(sch, copies.a, pattern)
    if field:
        if not product.panel:
            depth = len(sch.get(copies.b).bindings) - 1
            packing = sch.pack_bits(copies.b, 0, depth, pattern.b.dtype, pattern.size("k"))
            intrinsic_copies.in_panels(sch, packing, pattern, multiples["n"], along_columns, bool(blocks))
        sch.compute_at(copies.b, field, preserve_unit_loops=True)
        intrinsic_copies.unpack_in_registers(sch, copies.b, pattern, multiples["n"])
        sch.unroll(field)
    else:
        intrinsic_copies.in_panels(sch, copies.b, pattern, multiples["n"], along_columns, bool(blocks))

    sch.unroll(row)
    sch.unroll(vector)
    # Given several steps at once, LLVM regroups their integer additions, and spills the sums.
    sch.annotate(words, "pragma_auto_unroll_max_step", 0)
    sch.decompose_reduction(block, words)
    sch.annotate(whole := sch.blockize(inner[0]), patterns.TILED, "SSRS")
    sch.tensorize(whole, fit.name)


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
