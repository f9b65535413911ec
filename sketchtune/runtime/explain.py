"""Explaining a kernel: each top-level nest is built as its own program, and timed on what earlier ones made."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from sketchtune.analysis.access import accesses
from sketchtune.analysis.constants import phases, prepared
from sketchtune.analysis.launch import launch
from sketchtune.analysis.roofline import limit
from sketchtune.builder import CpuCompiled, compile_func
from sketchtune.builder.cpu import size
from sketchtune.builder.cpu.emit import WORK_PER_THREAD
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.passes import run_passes
from sketchtune.builder.tree import loops_in
from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.ir.stmt import Body, For, Stmt, Store, definitions, substatements
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.arguments import bind
from sketchtune.runtime.bound import NOTHING_BOUND
from sketchtune.runtime.caller import Caller
from sketchtune.runtime.cuda.caller import DeviceCaller, on_host
from sketchtune.runtime.explanation import Explanation, Stage
from sketchtune.runtime.host import HostCaller
from sketchtune.runtime.parameter import Parameter
from sketchtune.schedule.schedule import Schedule
from sketchtune.space.as_written import serial_nests
from sketchtune.space.reasons import reasons_for
from sketchtune.target import Target
from sketchtune.target.cuda import cupy

SAMPLES = 5  # their median is not moved by one or two interruptions
SAMPLE_SECONDS = 2e-3  # long enough that waking the threads does not count
MAX_REPEATS = 10_000  # in a sample, for a stage that is too short for the clock


def explain(caller: Caller, sch: Schedule, args: tuple[object, ...], keywords: Mapping[str, object]) -> Explanation:
    func, target = sch.func, caller.compiled.target
    once = prepared(func) if target.kind == "cpu" else ()
    nests = [nest for nest in func.root.body if nest not in once]
    programs = [_alone(func, nest, once) for nest in nests]
    given = _given(caller, args, keywords)
    notes = []
    try:
        whole, *times = _times(caller, programs, given)
    except Error as error:
        whole, times = None, [None] * len(nests)
        notes.append(f"Nothing was timed: {error}")
        if caller.compiled.checks and not (args or keywords):
            notes.append("The data was made up; pass arguments as for a call, with indices that are valid.")
    reasons, serial, stages = reasons_for(sch, target), serial_nests(func), []
    for nest, program, seconds in zip(nests, programs, times):
        blocks, own = _names((nest,)), phases(program).run if once else program
        shape = _cpu_shape(own, target) if target.kind == "cpu" else _gpu_shape(nest)
        passed_over = tuple(reason for reason in reasons if {reason.block, f"{reason.block}_update"} & {*blocks})
        least = limit(func if len(nests) == 1 else own, target)
        stages.append(Stage(blocks, seconds, *shape, least, passed_over, serial.get(nest)))
    return Explanation(sch, target, whole, limit(func, target), tuple(stages), _names(once), tuple(notes))


def _names(body: Body) -> tuple[str, ...]:
    return tuple(dict.fromkeys(definition.name for definition in definitions(body)))


def _alone(func: PrimFunc, nest: Stmt, once: Body) -> PrimFunc:
    """A program of one nest, after those that pack weights. What it shares with other nests becomes a parameter."""
    others = tuple(stmt for stmt in func.root.body if stmt is not nest and stmt not in once)
    own, packed, theirs = ({access.buffer for access in accesses(body)} for body in ((nest,), once, others))
    shared = tuple(buffer for buffer in func.root.allocs if buffer in (own & theirs) - packed)
    root = replace(func.root, body=(*once, nest), allocs=tuple(b for b in func.root.allocs if b not in shared))
    return replace(func, buffers=(*func.buffers, *shared), root=root, scheduled_from=None)


def _given(caller: Caller, args: tuple[object, ...], keywords: Mapping[str, object]) -> dict[Buffer, Array]:
    """Copies of the arguments, and of the bound ones that the kernel still holds."""
    func = caller.func
    arrays = {at: Parameter(func, at).placed(memory) for at, memory in caller.bound.memory.items() if memory.size}
    for parameter, arg in zip(caller.parameters, bind(caller.params, args, keywords) if args or keywords else ()):
        if arg is not None:
            view = parameter.view(on_host(parameter.name, arg) if isinstance(caller, DeviceCaller) else arg)
            arrays[parameter.position] = parameter.placed(parameter.memory_with(view))
    return {func.buffers[at]: array for at, array in arrays.items()}


def _times(caller: Caller, programs: list[PrimFunc], given: Mapping[Buffer, Array]) -> list[float | None]:
    """The seconds of the whole kernel, and then of each of the programs."""
    target, arrays, rng = caller.compiled.target, dict[Buffer, Any](), np.random.default_rng(0)
    on_device = cupy().asarray if target.kind == "cuda" else np.asarray

    def argument(parameter: Parameter, buffer: Buffer) -> Any:
        if buffer not in arrays:
            # Floats near 1 are safe to divide by, and 0 is the likeliest integer to be a valid index.
            made_up = dtypes.is_float(buffer.dtype) and parameter.role != "output" and buffer not in given
            values = rng.random(buffer.shape, np.float32) + 0.5 if made_up else given.get(buffer, 0)
            array = parameter.placed(parameter.memory_with(np.asarray(values)))
            arrays[buffer] = array if parameter.is_scalar else on_device(array)
        return arrays[buffer]

    def timed(each: Caller) -> float:
        args = tuple(argument(parameter, each.func.buffers[parameter.position]) for parameter in each.parameters)
        each.time(args, 1)
        repeats = int(SAMPLE_SECONDS / max(each.time(args, 1), SAMPLE_SECONDS / MAX_REPEATS)) or 1
        return median(each.time(args, repeats) for _ in range(SAMPLES)) / repeats

    whole = timed(caller)
    if len(programs) == 1:
        return [whole, whole]
    return [whole, *(timed(_caller(program, target)) for program in programs)]


def _caller(func: PrimFunc, target: Target) -> Caller:
    code = compile_func(func, target)
    return (
        HostCaller(func, code, NOTHING_BOUND)
        if isinstance(code, CpuCompiled)
        else DeviceCaller(func, code, NOTHING_BOUND)
    )


def _cpu_shape(func: PrimFunc, target: Target) -> tuple[int, int]:
    """Threads and lanes as lowering leaves them, since it vectorises loops of its own accord."""
    body = run_passes(func, target, PASSES).root.body
    parallel = [loop for loop in loops_in(body) if loop.kind == "parallel"]
    threads = [min(target.cores, loop.extent, size.work((loop,), target) // WORK_PER_THREAD) for loop in parallel]
    stores: Counter[int] = Counter()

    def count(body: Body, times: int, extent: int) -> None:
        for stmt in body:
            if isinstance(stmt, Store):
                stores[min(extent, target.vector_bytes // dtypes.itemsize(dtypes.widened(stmt.buffer.dtype)))] += times
            elif isinstance(stmt, For):
                count(stmt.body, times * stmt.extent, stmt.extent if stmt.kind == "vectorized" else extent)
            else:
                count(substatements(stmt), times, extent)

    count(body, 1, 1)
    return max([1, *threads]), max(stores, key=stores.__getitem__, default=1)


def _gpu_shape(nest: Stmt) -> tuple[int, int]:
    lanes = max((loop.extent for loop in loops_in((nest,)) if loop.kind == "vectorized"), default=1)
    return launch(nest).blocks * launch(nest).threads, lanes
