"""State: inputs that are fed by outputs of the call before, such as a decoder's cache or a recurrent layer's memory.

An output that is its input with more rows behind it is appended to in place. It lies in a buffer that has room for the
most rows, and its readers go through those that are filled:

    present = concat(past, new)          cache[:, past : past + length] = new
    scores = query @ present      ->     scores = query @ cache[:, : past + length]

Any other state has two buffers, which change roles at each call. Either way a call that fails has spoilt nothing.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from sketchtune.analysis.access import facts_of
from sketchtune.errors import Error
from sketchtune.ir.annotations import GROWING, STREAMED
from sketchtune.ir.expr import Buffer, Load, Op
from sketchtune.ir.index import ZERO, Index, Size, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.models.dims import bounds, dims_of, extents_of, from_index, index_of, sizes_in
from sketchtune.models.formulas import Append, Call, Formula, Program, Step
from sketchtune.models.graph import Graph, Node


def with_state(graph: Graph, state: Mapping[str, str]) -> Graph:
    """Return the graph with these outputs fed back into these inputs, once they have been found to fit."""
    if not isinstance(state, Mapping):
        raise Error(f"state must be a dict from inputs to outputs, such as {{'past': 'present'}}, not {state!r}")
    for kind, known, names in ("input", graph.inputs, state.keys()), ("output", graph.outputs, state.values()):
        if unknown := [name for name in names if name not in known]:
            raise Error(f"state names {unknown[0]!r}, but the model has no such {kind}; it has {', '.join(known)}")
    if twice := [name for name in state.values() if list(state.values()).count(name) > 1]:
        raise Error(f"the output {twice[0]!r} feeds two inputs; give each an output of its own, with an Identity node")
    graph = replace(graph, state=dict(state))
    for old, new in state.items():
        before, after = graph.types[old], graph.types[new]
        if (before.dtype, len(before.shape)) != (after.dtype, len(after.shape)):
            raise Error(f"{new!r}, {after.dtype} {after.dims}, cannot feed {old!r}, {before.dtype} {before.dims}")
    told = [dim for name in graph.inputs if name not in state for dim in graph.types[name].dims]
    known_sizes = {
        *growth(graph),
        *(size for dim in told if len(terms := index_of(dim).terms) == 1 for size, _ in terms),
    }
    for name in state:
        if hidden := [size for size in sizes_in(*graph.types[name].dims) if size not in known_sizes]:
            raise Error(
                f"the size {hidden[0]} of the state {name!r} never grows, and no input has it; give it a number"
            )
    return graph


def growth(graph: Graph) -> dict[Size, tuple[Any, Any]]:
    """Return each size that changes from call to call, with the extent of state that has it and that extent's next."""
    found: dict[Size, tuple[Any, Any]] = {}
    for old, new in graph.state.items():
        for before, after in zip(graph.types[old].dims, graph.types[new].dims):
            if before == after:
                continue
            match index_of(before).terms:
                case [(Size(step=1) as size, 1)] if bounds(before)[0] == 0:
                    first, following = found.setdefault(size, (before, after))
                    if (first, following) != (before, after):
                        raise Error(
                            f"{before} becomes {after} in {new!r}, but {following} in other state; name it apart"
                        )
                case _:
                    raise Error(
                        f"{new!r} has {after} elements where {old!r} has {before}; state that grows starts empty, so "
                        "give that size of the input a range of its own that starts at 0, such as range(0, 2049)"
                    )
    return found


def append_in_place(program: Program, state: Mapping[str, str]) -> Program:
    """Turn each concatenation of a state and new rows, if that is the next state, into an `Append`."""
    inputs, outputs = dict(program.inputs), dict(program.outputs)
    makers = {step.output: step for step in program.steps if isinstance(step, Formula)}
    first: list[Step] = []
    replaced: dict[Step, list[Step]] = {}
    for old, new in state.items():
        past, present = inputs[old], makers.get(outputs[new])
        if present and (dim := _appended_dim(present, past)) is not None:
            room = (*past.shape[:dim], int(present.output.shape[dim]), *past.shape[dim + 1 :])
            inputs[old], outputs[new] = (Buffer(name, room, past.dtype) for name in (old, new))
            rows = _new_rows(present, dim, start := index_of(past.shape[dim]))
            first.append(_filled_part(past, inputs[old], present.nodes))
            append = Append(outputs[new], inputs[old], rows.output, dim, start)
            replaced[present] = [rows, append, _filled_part(present.output, outputs[new], present.nodes)]
    steps = [*first, *(new for step in program.steps for new in replaced.get(step, [step]))]
    return replace(program, inputs=inputs, outputs=outputs).with_steps(steps)


def mark_calls(program: Program, growing: Collection[Size]) -> Program:
    """Tell each kernel which of its sizes grow, since one token may meet any of those, and which arrays are caches."""
    caches = {step.output for step in program.steps if isinstance(step, Append)}

    def marked(call: Call) -> Call:
        marks = {
            GROWING: [at for at, size in enumerate(call.sizes) if not size.vars.isdisjoint(growing)],
            STREAMED: [at for at, buffer in enumerate(call.inputs) if buffer in caches],
        }
        found = {name: positions for name, positions in marks.items() if positions}
        return replace(call, func=replace(call.func, attrs={**call.func.attrs, **found})) if found else call

    return replace(program, steps=[marked(step) if isinstance(step, Call) else step for step in program.steps])


def _appended_dim(formula: Formula, past: Buffer) -> int | None:
    """Return the dimension along which a formula has all of `past` and then other elements, if it has."""
    match formula.value:
        case Op("if_then_else", (condition, kept, _)) if kept == Load(past, formula.element):
            old, new = dims_of(past.shape), dims_of(formula.output.shape)
            grown = [dim for dim in range(len(old)) if old[dim] != new[dim]]
            if len(grown) == 1:
                room = index_of(old[dim := grown[0]]) - 1 - formula.element[dim]
                return dim if facts_of(condition) == ((room,), True) else None
    return None


def _new_rows(formula: Formula, dim: int, start: Index) -> Formula:
    """Return the formula of what lies past `start` in a concatenation."""
    assert isinstance(formula.value, Op)
    count = dims_of(formula.output.shape)[dim] - from_index(start)
    own = [Var(formula.axes[dim].name, *extents_of([count]))] * (count != 1)
    axes = (*formula.axes[:dim], *own, *formula.axes[dim + 1 :])
    value = Rewrite({formula.axes[dim]: (own[0].index if own else ZERO) + start}).expr(formula.value.args[2])
    return Formula(replace(formula.output, shape=tuple(axis.extent for axis in axes)), axes, value, formula.nodes)


def _filled_part(dense: Buffer, cache: Buffer, nodes: tuple[Node, ...]) -> Formula:
    """Return a copy from the cache. It is inlined into every reader that is a formula."""
    axes = tuple(Var(f"i{dim}", extent) for dim, extent in enumerate(dense.shape))
    return Formula(dense, axes, Load(cache, tuple(axis.index for axis in axes)), nodes)
