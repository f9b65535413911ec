"""`create_prim_func`, which turns a graph of tensors into a function."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import Var
from sketchtune.ir.sizes import size_of
from sketchtune.ir.spelling import Namer
from sketchtune.ir.stmt import Definition, definitions
from sketchtune.language.func import PrimFunc
from sketchtune.language.te.tensor import Resolve, Stage, Tensor, TensorBuffer, VariableBuffer
from sketchtune.language.value import Value, describe


def create_prim_func(ops: Sequence[Any], index_dtype_override: str | None = None) -> PrimFunc:
    """The function whose parameters are these tensors and variables, in order. Other tensors become its buffers."""
    listed = _parameters(ops)
    stages = in_order(listed)
    used = list(dict.fromkeys([*listed, *(b for stage in stages for b in (*stage.inputs, *stage.outputs))]))
    extents = [size for buffer in used for size in buffer.shape]
    extents += [axis.var.extent for stage in stages for each in definitions(stage.body) for axis in each.axes]
    in_sizes: frozenset[Var] = frozenset().union(*(size_of(extent).vars for extent in extents))
    sizes = [
        buffer
        for buffer in used
        if isinstance(buffer, VariableBuffer)
        and (buffer.size in in_sizes or (buffer not in listed and buffer.dtype in ("int32", "int64")))
    ]
    params = [buffer for buffer in listed if buffer not in sizes]
    allocs = [b for stage in stages for b in (*stage.allocs, *stage.outputs) if b not in listed]
    for buffer in used:
        if not stage_of(buffer) and buffer not in listed and buffer not in sizes:
            raise Error(f"{buffer.name} is read but is not a parameter; add it to the list given to create_prim_func")

    rewrite, names = _Assemble(sizes), Namer()
    for b in [*params, *allocs]:
        rewrite.buffers[b] = Buffer(names.fresh(b.name), b.shape, b.dtype, b.scope, b.strides, b.scalar)
    body = tuple(stmt for stage in stages for stmt in rewrite.body(stage.body))
    free = sorted({params.index(b) for stage in stages for b in stage.layout_free if b in params})
    root = Definition("root", (), body, allocs=tuple(map(rewrite.buffer, allocs)))
    return PrimFunc("main", tuple(map(rewrite.buffer, params)), root, {"layout_free_buffers": free} if free else {})


class _Assemble(Resolve):
    """Resolves size variables, and gives each block a unique name and a new identity."""

    def __init__(self, sizes: Sequence[VariableBuffer]) -> None:
        super().__init__(sizes)
        self.names = Namer(["root"])

    def definition(self, old: Definition) -> Definition:
        name = self.names.fresh(old.name)
        return replace(super().definition(old), name=name, identity=object())


def _parameters(args: object) -> dict[Buffer, None]:
    if not isinstance(args, list | tuple):
        raise Error(f"create_prim_func takes a list of tensors, such as [A, B, C], not {describe(args)}")
    buffers: dict[Buffer, None] = {}
    for arg in args:
        match arg:
            case Tensor(buffer=buffer) | Value(expr=Load(VariableBuffer() as buffer)):
                if buffer in buffers:
                    raise Error(f"{buffer.name} is listed twice; create_prim_func takes each tensor once")
                buffers[buffer] = None
            case _:
                raise Error(f"create_prim_func takes tensors and te.var variables, not {describe(arg)}")
    return buffers


def stage_of(buffer: Buffer) -> Stage | None:
    return buffer.stage if isinstance(buffer, TensorBuffer) else None


def in_order(results: Iterable[Buffer]) -> list[Stage]:
    """Sort the stages that `results` depend on topologically: depth first, as TVM orders them."""
    order: list[Stage] = []
    seen: set[Stage] = set()
    stack: list[tuple[Stage | None, Iterator[Buffer]]] = [(None, iter(results))]
    while stack:
        stage, inputs = stack[-1]
        if producer := next((s for s in map(stage_of, inputs) if s and s not in seen), None):
            seen.add(producer)
            stack.append((producer, iter(producer.inputs)))
        else:
            stack.pop()
            order += [stage] if stage else []
    # An update in place makes the order visible. It is then the order in which the stages were written.
    return sorted(order, key=lambda stage: stage.serial) if any(stage.updated for stage in order) else order
