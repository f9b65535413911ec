"""Which nests of a scheduled program still run one step at a time, and what keeps them so."""

from sketchtune.analysis.dependence import carried
from sketchtune.analysis.privatisation import in_scopes, used_by, written_by
from sketchtune.ir.annotations import UNLIKELY
from sketchtune.ir.sizes import has_extern
from sketchtune.ir.stmt import For, Stmt, definitions, loops_in, substatements, walk
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.primitives import plain_loops

MIN_STEPS = 8192  # a shorter nest would gain nothing from threads, and is not worth a line


def serial_nests(func: PrimFunc) -> dict[Stmt, str]:
    """A sentence for each long nest that has neither threads nor vectors, though it has loops."""
    return {nest: _sentence(func, nest) for nest in func.root.body if _is_serial(nest)}


def _is_serial(nest: Stmt) -> bool:
    loops = loops_in((nest,))
    is_concurrent = (loop.kind not in ("serial", "unroll") and loop.extent > 1 for loop in loops)
    return _usual_steps(nest) >= MIN_STEPS and not any(is_concurrent)


def _usual_steps(stmt: Stmt) -> int:
    """The steps of a statement, without those of the fallbacks that ordinary data never reach."""
    times = stmt.extent * (UNLIKELY not in stmt.attrs) if isinstance(stmt, For) else 1
    return times * (sum(map(_usual_steps, substatements(stmt))) or 1)


def _sentence(func: PrimFunc, nest: Stmt) -> str:
    outputs = ", ".join(sorted(buffer.name for buffer in written_by(nest)))
    return f"The nest that writes {outputs} stays as written, on one thread: {_cause(func, nest)}."


def _cause(func: PrimFunc, nest: Stmt) -> str:
    if has_extern((nest,)) or any(each.views for each in definitions((nest,))):
        return "it has views or intrinsics, whose loops are not looked into"
    elsewhere = frozenset().union(*(used_by(other) for other in func.root.body if other is not nest))
    plain, temporaries = plain_loops.opened((nest,))
    own = [buffer for buffer in func.root.allocs if buffer not in elsewhere]
    loops = [stmt for stmt in walk(in_scopes(plain, [*own, *temporaries])) if isinstance(stmt, For) and stmt.extent > 1]
    if free := next((loop for loop in loops[:1] if not carried(loop)), None):
        return f"the iterations of loop {free.var.name} are independent, but the schedule leaves it serial"
    ties = (
        f"loop {loop.var.name} through {' and '.join(b.name for b in found)}"
        for loop in loops
        if (found := carried(loop))
    )
    return f"an iteration may depend on an earlier one, in {', and in '.join(dict.fromkeys(ties))}"
