"""Removing the steps that need no buffer of their own: reshapes, transposes, and links of element-wise chains."""

from dataclasses import replace
from functools import partial
from itertools import islice
from math import prod
from typing import Any

from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import MEMORY, ZERO, Digit, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import is_fixed, is_size
from sketchtune.models.dims import bounds, dims_of, from_index, reshaped_element
from sketchtune.models.factors import move_factors
from sketchtune.models.formulas import Formula, Program, Step, View, nodes_of, substituted

# Expression nodes in a formula. A GELU of a biased sum has 40; a chain that uses each value twice doubles at each link.
MAX_NODES = 200
_DEAR = *ops.MATH, "div"


def simplify(program: Program) -> Program:
    return _inline(_reshape_late(move_factors(_inline(_with_views(program)))))


def _with_views(program: Program) -> Program:
    """Turn reshapes into views. One of a slice, a transpose or a broadcast would need that to be copied first.

    So such a chain of moves is seen as a whole, and if all that it comes to is a renaming, that takes its place.
    """
    chains: dict[Buffer, Formula] = {}  # each as one load from the buffer that it starts at
    steps = []
    for step in program.steps:
        new = _as_view(step, program)
        if isinstance(step, Formula) and _moves(step):
            whole = step
            if before := chains.get(step.inputs[0]):
                whole = _merged(before, step)
                new = _as_view(whole, program) if _renames(whole) else new
            is_chain = before or (new is step and _renames(step))
            if is_chain and _moves(whole) and step.output not in program.exposed:
                chains[step.output] = whole
        steps.append(new)
    return program.with_steps(steps)


def _moves(formula: Formula) -> bool:
    """Whether a formula only takes elements of one buffer, at places that depend on no data."""
    return isinstance(formula.value, Load) and len(formula.loads) == 1 and not formula.reduce_axes


def _renames(formula: Formula) -> bool:
    """Whether a formula only gives other indices to the elements of one buffer.

    They are affine, but for one outer dimension whose slices may each be repeated, as grouped heads are.
    """
    if not isinstance(load := formula.value, Load) or formula.reduce_axes:
        return False
    repeated = [index for index in load.indices[:-1] if _is_quotient(index)][:1]
    return _is_affine(Load(load.buffer, tuple(ZERO if index in repeated else index for index in load.indices)))


def _is_quotient(index: Index) -> bool:
    return isinstance(digit := index.atom, Digit) and not digit.modulus and type(digit.source.atom) is Var


def _merged(formula: Formula, reader: Formula) -> Formula:
    expand = partial(substituted, buffer=formula.output, axes=formula.axes, value=formula.value)
    return replace(reader.with_loads(expand), nodes=nodes_of([formula, reader]))


def _as_view(step: Step, program: Program) -> Step:
    """Turn a copy that keeps the elements' order into a view, unless the shapes are equal and it can be inlined."""
    match step:
        case Formula(output, value=Load(source, indices), reduce_axes=()) if source not in program.constants:
            old, new = dims_of(source.shape), dims_of(output.shape)
            keeps_order = prod(old) == prod(new) and indices == reshaped_element(step.element, new, old)
            if keeps_order and (old != new or output in program.exposed):
                return View(output, source)
    return step


def _inline(program: Program) -> Program:
    """Inline formulas into their readers. It goes backwards, so that a GELU's branches join before their source."""
    readers: dict[Buffer, dict[int, None]] = {}
    kept: dict[int, Step] = {}
    for position, step in reversed(list(enumerate(program.steps))):
        places = {place: None for output in step.outputs for place in readers.get(output, ())}
        formulas = [reader for place in places if isinstance(reader := kept[place], Formula)]
        is_hidden = isinstance(step, Formula) and step.output not in program.exposed
        if isinstance(step, Formula) and is_hidden and (merged := _inlined(step, formulas)):
            kept |= dict(zip(places, merged))
        else:
            kept[position], places = step, {position: None}
        for buffer in step.inputs:
            readers.setdefault(buffer, {}).update({p: None for p in places if buffer in kept[p].inputs})
    return replace(program, steps=[kept[position] for position in sorted(kept)])


def _inlined(formula: Formula, readers: list[Formula]) -> list[Formula]:
    """Return the readers with the formula inlined into them, or nothing if that would add work."""
    renames = _renames(formula)
    is_link = len(readers) == 1 and readers[0].reads_one_to_one(formula.output)
    is_link = is_link and not _is_better_stored(formula, readers[0])
    if renames and not _is_affine(formula.loads[0]):  # A window would have to divide at each of its taps.
        renames = not any(_slides(reader, formula.output) for reader in readers)
    if (
        formula.reduce_axes
        or formula.attrs
        or not (renames or is_link or _is_of_positions(formula) or _widens(formula))
    ):
        return []
    merged = [_merged(formula, reader) for reader in readers]
    is_too_large = not renames and any(next(islice(ops.subexpressions(f.value), MAX_NODES, None), None) for f in merged)
    return [] if is_too_large or (not formula.loads and any(map(_loses_check, readers, merged))) else merged


def _is_better_stored(formula: Formula, reader: Formula) -> bool:
    """Whether a formula makes bytes for a reader that has a wider operand too. Only one of the two can be fused."""
    is_bytes, size = formula.output.dtype in ("int8", "uint8"), prod(formula.output.shape)
    return is_bytes and any(other.itemsize > 1 and prod(other.shape) == size for other in reader.inputs)


def _widens(formula: Formula) -> bool:
    """Whether a formula makes floats of narrower integers by plain arithmetic, which is cheaper than loading them."""
    largest = max(
        (load.buffer for load in formula.loads), key=lambda buffer: prod(buffer.shape), default=formula.output
    )
    is_narrow = largest.dtype in dtypes.INTEGERS and largest.itemsize < formula.output.itemsize
    return is_narrow and dtypes.is_float(formula.output.dtype) and not _uses(formula, *_DEAR, "if_then_else")


def _uses(formula: Formula, *names: str) -> bool:
    return any(isinstance(e, Op) and e.name in names for e in ops.subexpressions(formula.value))


def _slides(formula: Formula, buffer: Buffer) -> bool:
    indices = (index for load in formula.loads if load.buffer is buffer for index in load.indices)
    return any(len(index.vars) > 1 and not index.vars.isdisjoint(formula.reduce_axes) for index in indices)


def _is_of_positions(formula: Formula) -> bool:
    """Whether a formula is cheaper than a load, as positions and masks are. With fixed sizes it would be a constant."""
    if formula.loads:
        return False
    is_one_number = all(map(is_size, ops.variables(formula.value)))
    return is_one_number or not _uses(formula, *_DEAR)


def _loses_check(old: Formula, new: Formula) -> bool:
    """Whether an index that was loaded, and so checked when it is used, has become one that may be out of range."""
    loaded = {(load.buffer, dim) for load in old.loads for dim, i in enumerate(load.indices) if MEMORY in i.vars}
    return any(
        (load.buffer, dim) in loaded and MEMORY not in index.vars and not _is_within(index, size)
        for load in new.loads
        for dim, (index, size) in enumerate(zip(load.indices, dims_of(load.buffer.shape)))
    )


def _is_within(index: Index, size: Any) -> bool:
    is_an_axis = type(axis := index.atom) is Var and dims_of([axis.extent]) == (size,)
    last = from_index(index) if is_fixed(index) else index.hi
    return is_an_axis or (index.lo >= 0 and bounds(size - last)[0] > 0)


def _reshape_late(program: Program) -> Program:
    """Move reshapes after the element-wise work that follows them, so that this work can fuse with its producer."""
    sources: dict[Buffer, Buffer] = {}  # of the views that have one reader, and are their source's only one
    steps: list[Step] = []
    for step in program.steps:
        made = [step]
        if isinstance(step, Formula) and not step.reduce_axes:
            viewed = [load.buffer for load in step.loads if load.buffer in sources and load.indices == step.element]
            if viewed and dims_of(viewed[0].shape) == dims_of(step.output.shape):
                made = _in_shape_of(sources[viewed[0]], viewed[0], step, program) or made
        if isinstance(view := made[-1], View) and len(program.readers[view.output]) == 1:
            is_shared = len(program.readers.get(view.source, ())) > 1 or view.source in program.inputs.values()
            sources |= {} if is_shared else {view.output: view.source}
        steps += made
    return program.with_steps(steps)


def _in_shape_of(source: Buffer, view: Buffer, formula: Formula, program: Program) -> list[Step]:
    """Return the formula in the shape of `source`, between views; or nothing if its indices would need division."""
    axes = tuple(Var(f"i{dim}", extent) for dim, extent in enumerate(source.shape))
    element = tuple(axis.index for axis in axes)
    old = reshaped_element(element, dims_of(source.shape), shape := dims_of(view.shape))
    seen = {view: source}

    def reshaped(load: Load) -> Expr:
        if load.indices != old or dims_of(load.buffer.shape) != shape or load.buffer in program.constants:
            return load
        return Load(seen.setdefault(load.buffer, replace(load.buffer, shape=source.shape)), element)

    value = Rewrite(dict(zip(formula.axes, old)), on_load=reshaped).expr(formula.value)
    moved = replace(formula, output=replace(formula.output, shape=source.shape), axes=axes, value=value)
    if not all(map(_is_affine, moved.loads)):
        return []
    operands = [View(new, buffer) for buffer, new in seen.items() if buffer is not view]
    return [*operands, moved, View(formula.output, moved.output)]


def _is_affine(load: Load) -> bool:
    """Whether the indices are linear in the axes. What they add of sizes is a constant within a call."""
    atoms = (atom for index in load.indices for atom, _ in index.terms)
    return all(isinstance(atom, Var) or all(map(is_size, atom.vars)) for atom in atoms)
