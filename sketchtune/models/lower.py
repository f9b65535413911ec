"""Lowering a graph to the kernel calls of one kind of target. Each step has a file of its own that says why."""

from dataclasses import replace

from sketchtune.analysis.convolution import convolution
from sketchtune.ir.annotations import WINOGRAD
from sketchtune.ir.spelling import Namer, identifier
from sketchtune.ir.stmt import definitions
from sketchtune.language.func import PrimFunc
from sketchtune.models.batch_norms import fold_batch_norms
from sketchtune.models.common_nodes import merge_common_nodes
from sketchtune.models.dims import Dim, bounds, dims_of
from sketchtune.models.formulas import Call, Program, Step, as_program
from sketchtune.models.fusion import fuse
from sketchtune.models.graph import Graph
from sketchtune.models.layout import choose_layouts
from sketchtune.models.simplify import simplify
from sketchtune.models.state import append_in_place, growth, mark_calls
from sketchtune.models.tied_weights import read_in_place, share_tables
from sketchtune.target import Target


def lower(graph: Graph, target: Target, winograd: bool = True) -> Program:
    """Return a program of calls and views alone. A model shares it between all targets of one kind."""
    graph = merge_common_nodes(fold_batch_norms(graph))
    program = as_program(graph)
    program = append_in_place(program, graph.state)
    program = simplify(program)
    program = choose_layouts(program)
    program, tables = share_tables(program) if target.kind == "cpu" else (program, set())
    program = fuse(program, target)
    program = read_in_place(program, tables)
    program = mark_calls(program, growth(graph))
    if not winograd and target.kind == "cpu":
        program = replace(program, steps=list(map(_without_winograd, program.steps)))
    return _name_workloads(program, graph)


def _without_winograd(step: Step) -> Step:
    """Mark a call that has a 3x3 convolution. The mark is part of its key, so it gets records of its own."""
    if isinstance(step, Call) and any(map(convolution, definitions(step.func.root.body))):
        return replace(step, func=step.func.with_attr(WINOGRAD, False))
    return step


def _spelt(size: int | Dim) -> str:
    return "to".join(map(str, dict.fromkeys(bounds(size))))


def _name_workloads(program: Program, graph: Graph) -> Program:
    """Give calls of equal functions one function with a name of its own, and put their nodes in the graph's order."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    names, steps = Namer(), []
    named: dict[PrimFunc, PrimFunc] = {}
    for step in program.steps:
        if isinstance(step, Call):
            if (func := step.func) not in named:
                shape = "x".join(map(_spelt, dims_of(func.buffers[-1].shape))) or "scalar"
                named[func] = replace(func, name=names.fresh(identifier(f"{func.name}_{shape}")))
            step = replace(step, func=named[func], nodes=tuple(sorted(step.nodes, key=order.__getitem__)))
        steps.append(step)
    return replace(program, steps=steps)
