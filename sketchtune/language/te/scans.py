"""`scan`: tensors in which each step along the first axis is computed from the steps before it."""

from collections.abc import Collection, Sequence
from typing import Any

from sketchtune.analysis.access import accesses, writes
from sketchtune.analysis.region import least
from sketchtune.errors import Error
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import MEMORY, Index, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, Definition, For, Stmt, Store, definitions
from sketchtune.language.te.create import in_order, stage_of
from sketchtune.language.te.stages import in_loops
from sketchtune.language.te.tensor import Stage, Tensor, TensorBuffer, checked_name
from sketchtune.language.value import as_tuple, describe


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: object = None,
) -> Any:
    """The tensor that starts as `init`, and whose later steps are those of `update`. Given lists, it gives a tuple.

    `update` reads earlier steps of the result through `state_placeholder`, itself or by way of other tensors that
    have the steps as their first axis. `inputs`, a hint in TVM, is not needed.
    """
    inits, updates, states = (
        _buffers(*pair) for pair in ((init, "init"), (update, "update"), (state_placeholder, "state"))
    )
    first, steps = _steps(inits, updates, states)
    stage, names = Stage(), [checked_name(name)] if len(states) == 1 else [f"{name}_v{n}" for n in range(len(states))]
    stage.outputs = tuple(TensorBuffer(each, b.shape, b.dtype, stage=stage) for each, b in zip(names, states))
    cell = _cell(updates, states)
    time = Var("t", steps)
    # The cell's own tensors are copies, since the user may also use them outside the scan.
    own = {
        buffer: Buffer(buffer.name, buffer.shape, buffer.dtype)
        for each in cell
        for buffer in (*each.allocs, *each.outputs)
    }
    direct = {new: result for new, result in zip(updates, stage.outputs) if updates.count(new) == 1 and new in own}
    rename = Rewrite(buffers=own | direct | dict(zip(states, stage.outputs)))
    nests = [nest for each in cell for nest in each.body]
    nests += [_copy(result, new) for new, result in zip(updates, stage.outputs) if new not in direct]
    body = tuple(_step(nest, time.index + first, states[0].shape[0]) for nest in nests)
    _require_earlier_steps(body, time.index + first, states, own.keys())
    stage.body = tuple(_copy(result, start) for result, start in zip(stage.outputs, inits))
    stage.body += (For(time, rename.body(body)),) if steps else ()
    stage.allocs = tuple(new for old, new in own.items() if old not in direct)
    read = [*inits, *updates, *(buffer for each in cell for buffer in each.inputs)]
    stage.inputs = tuple(dict.fromkeys(buffer for buffer in read if buffer not in own and buffer not in states))
    results = tuple(map(Tensor, stage.outputs))
    return results if len(results) > 1 else results[0]


def _buffers(tensors: Any, what: str) -> list[Buffer]:
    for tensor in as_tuple(tensors):
        if not isinstance(tensor, Tensor):
            raise Error(f"a scan's {what} is a tensor or a list of them, not {describe(tensor)}")
    return [tensor.buffer for tensor in as_tuple(tensors)]


def _steps(inits: Sequence[Buffer], updates: Sequence[Buffer], states: Sequence[Buffer]) -> tuple[int, int]:
    """How many steps the inits give, and how many follow."""
    if not len(inits) == len(updates) == len(states) > 0:
        raise Error("a scan takes one init and one update for each state")
    for start, new, state in zip(inits, updates, states):
        if stage_of(state) or not state.shape:
            raise Error(f"the state {state.name} must be a te.placeholder with the steps as its first axis")
        shape = (*states[0].shape[:1], *state.shape[1:])
        for what, buffer, wanted in (
            ("state", state, shape),
            ("update", new, shape),
            ("init", start, (*inits[0].shape[:1], *shape[1:])),
        ):
            if (buffer.shape, buffer.dtype) != (wanted, state.dtype) or len(wanted) < len(shape):
                raise Error(
                    f"the {what} {buffer.name} is {buffer.dtype} {buffer.shape}, but must be {state.dtype} {wanted}"
                )
    first, total = inits[0].shape[0], states[0].shape[0]
    if isinstance(first, Symbolic) or first > total:
        raise Error(f"a scan of {total} steps cannot start with {first}; give its init a fixed number, and no more")
    return first, Symbolic(total.size - first) if isinstance(total, Symbolic) else total - first


def _cell(updates: Sequence[Buffer], states: Sequence[Buffer]) -> list[Stage]:
    """The stages that depend on a state, and so run at each step."""
    cell, changing = [], set(states)
    for stage in in_order(updates):
        if changing.intersection(stage.inputs):
            cell.append(stage)
            changing.update(stage.outputs)
    return cell


def _copy(to: Buffer, source: Buffer) -> Stmt:
    axes = [Var(f"i{dim}", extent) for dim, extent in enumerate(source.shape)]
    at = tuple(var.index for var in axes)
    return in_loops(Definition(f"{to.name}_{source.name}", (), (Store(to, at, Load(source, at)),)), axes, ())[0]


def _step(nest: Stmt, time: Index, total: int) -> Stmt:
    """One step of a stage: its nest without the outermost loop."""
    name = writes(definitions((nest,))[0])[0].name if definitions((nest,)) else "a stage"
    written = {access.indices[:1] for access in accesses((nest,)) if access.write}
    if (
        not isinstance(nest, For)
        or repr(nest.extent) != repr(total)
        or written != {(nest.var.index,)}
        or len(nest.body) > 1
    ):
        raise Error(f"{name} depends on a scan's state, so it must be a te.compute whose first axis is the steps")
    return Rewrite({nest.var: time}).stmt(nest.body[0])


def _require_earlier_steps(body: Body, time: Index, states: Sequence[Buffer], cell: Collection[Buffer]) -> None:
    for read in (access for access in accesses(body) if not access.write):
        lag = time - read.indices[0] if read.indices else Index(0)
        if read.buffer in states and (MEMORY in lag.vars or least(lag, read.facts) < 1):
            raise Error(
                f"a scan's update reads {read.buffer.name} at a step that may not be done; read step t - 1 or earlier"
            )
        if read.buffer in cell and (lag.lo or lag.hi):
            raise Error(
                f"{read.buffer.name} is computed at each step of a scan and is gone at the next; make it a state"
            )
