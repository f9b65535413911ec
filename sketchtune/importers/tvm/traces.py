"""Replaying a trace of TVM's, whose instructions are `[kind, inputs, attributes, outputs]`, on a `Schedule`."""

import ast
import re
from collections.abc import Callable
from typing import Any

from sketchtune.database.record import DAMAGE, require_short
from sketchtune.errors import Error, ScheduleError
from sketchtune.importers.tvm.nodes import Graph
from sketchtune.importers.tvm.workloads import Printer
from sketchtune.language.func import PrimFunc
from sketchtune.language.script.interpreter import Interpreter
from sketchtune.language.script.source import Source
from sketchtune.language.value import as_tuple
from sketchtune.schedule.schedule import Schedule

# These take their inputs and then their attributes, in order. `UnsafeSetDType` is left out, since it changes results.
_PLAIN = """
    AddUnitLoop Bind Blockize CacheIndex CacheInplace ComputeAt ComputeInline DecomposePadding DecomposeReduction
    EnterPostproc FuseReductionEpilogue GetChildBlocks GetConsumers GetLoops GetOutputBlocks GetProducers PadEinsum
    Parallel ReadAt ReorderBlockIterVar ReverseComputeAt ReverseComputeInline RollingBuffer SampleCategorical
    SampleComputeLocation SamplePartitionedTile SamplePerfectTile SetScope StorageAlign Tensorize Unannotate Unroll
    Vectorize WriteAt
""".split()  # noqa: SIM905
_SIDES = ("read", "write")


def replay(func: PrimFunc, saved: Any) -> Schedule:
    instructions, decisions = saved
    require_short(len(instructions), func, "the trace")
    sch, handles, decided = Schedule(func, seed=0), dict[str, Any]({"None": None}), dict(decisions)

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decode, value))
        if isinstance(value, str) and not value.startswith("{"):  # which is an index map
            return value[1:-1] if value.startswith('"') else handles[value]
        return value

    for position, (kind, inputs, attrs, outputs) in enumerate(instructions):
        try:
            name, args = _call(kind, decode(inputs), attrs)
            result = getattr(sch, name)(*args, **({"decision": decided[position]} if position in decided else {}))
            if len(results := () if result is None else as_tuple(result)) != len(outputs):
                raise Error(f"it gives {len(results)} results here, and gave {len(outputs)} in TVM")
        except DAMAGE as error:
            raise ScheduleError(f"instruction {position}, {kind}: {error}") from None
        handles.update(zip(outputs, results))
    return sch


def _call(kind: str, inputs: list[Any], attrs: list[Any]) -> tuple[str, list[Any]]:
    """The primitive of an instruction, and its arguments. Older releases have fewer attributes."""
    name = re.sub(r"(?<=.)[A-Z]", r"_\g<0>", kind).lower()
    match kind, [*inputs, *attrs]:
        case "GetBlock" | "GetSBlock", [block, *_]:
            return "get_block", [block]
        case "Split" | "LoopPartition", _:
            return name, [inputs[0], inputs[1:]]
        case "Fuse" | "Reorder" | "Merge", _:
            return name, inputs
        case "RFactor", args:
            return "rfactor", args
        case "Annotate", [annotated, value, key]:
            return name, [annotated, key, value]
        case "CacheRead" | "CacheWrite", _:
            return name, [inputs[0], *attrs, *inputs[1:]]
        case "ReindexCacheRead" | "ReindexCacheWrite", [block, index_map, position, scope]:
            return name, [block, position, scope, _index_map(index_map)]
        case "ReIndex", [block, position, side, *_]:
            return "reindex", [block, (_SIDES[side], position)]
        case "TransformBlockLayout", [block, index_map]:
            return name, [block, _index_map(index_map)]
        case ("TransformLayout", [block, str(index_map), position, side, *_]) | (
            "TransformLayout",
            [block, position, side, str(index_map), *_],
        ):
            return name, [block, (_SIDES[side], position), _index_map(index_map)]
        case _, args if kind in _PLAIN:
            return name, args
    raise Error("it is not supported")


def _index_map(saved: str) -> Callable[..., Any]:
    node, printer = Graph(saved).root, Printer()
    names = list(map(printer.name, node.items("initial_indices")))
    source = Source(f"[{', '.join(map(printer.expr, node.items('final_indices')))}]", "its index map")

    def index_map(*indices: Any) -> Any:
        interpreter = Interpreter(source, {}, trusted=False)
        interpreter.names.update(zip(names, indices, strict=True))
        (stmt,) = source.body
        assert isinstance(stmt, ast.Expr)
        return interpreter.value(stmt.value)

    return index_map
