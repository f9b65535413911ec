"""Explaining a kernel: each top-level nest is built as its own program, and timed on what earlier ones made."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from operator import le
from statistics import median
from typing import Any

import numpy as np

from sketchtune.analysis.access import accesses
from sketchtune.analysis.constants import phases, prepared
from sketchtune.analysis.launch import launch
from sketchtune.analysis.roofline import Limit, limit
from sketchtune.builder import CpuCompiled, compile_func
from sketchtune.builder.cpu import size
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.passes import run_passes
from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Size
from sketchtune.ir.sizes import size_variables
from sketchtune.ir.stmt import Body, For, Stmt, Store, definitions, loops_in, substatements
from sketchtune.language.func import PrimFunc, at_sizes
from sketchtune.runtime.arguments import bind
from sketchtune.runtime.bound import NOTHING_BOUND
from sketchtune.runtime.caller import Caller
from sketchtune.runtime.cuda.caller import DeviceCaller, on_host
from sketchtune.runtime.explanation import Explanation, Stage
from sketchtune.runtime.host import HostCaller
from sketchtune.runtime.parameter import Parameter
from sketchtune.schedule.schedule import Schedule, replayed
from sketchtune.schedule.variants import VARIANTS, variants_of
from sketchtune.space.as_written import serial_nests
from sketchtune.space.reasons import reasons_for
from sketchtune.target import Target
from sketchtune.target.cuda import cupy

SAMPLES = 5  # their median is not moved by one or two interruptions
SAMPLE_SECONDS = 2e-3  # long enough that waking the threads does not count
MAX_REPEATS = 10_000  # in a sample, for a stage that is too short for the clock


def explain(caller: Caller, sch: Schedule, args: tuple[object, ...], keywords: Mapping[str, object]) -> Explanation:
    variant = next(each for each in variants_of(sch.func) if all(map(le, caller.sizes, each.ends)))
    sch = sch if variant.trace is None else replayed(variant.func.original, variant.trace)
    func, target = sch.func, caller.compiled.target
    sizes = {size: caller.sizes[position] for size, position in variant.positions.items()}
    # A padded stage has the work of the upper ends, and a call does its share of that.
    least, most = (
        limit(at_sizes(caller.func.original, own) if own else func, target) for own in (caller.sizes, variant.ends)
    )
    share = least.seconds / most.seconds if most.seconds else 1
    once = prepared(func) if target.kind == "cpu" else ()
    nests = [nest for nest in func.root.body if nest not in once]
    programs = [_alone(func, (nest,), once) for nest in nests]
    given = {func.buffers[at]: array for at, array in _given(caller, args, keywords).items()}
    # How much of a padded stage a call needs is known only from its readers, so it is timed together with them.
    tails = [_alone(func, tuple(nests[first:]), once) for first in range(1, len(nests)) if sizes]
    notes = []
    try:
        whole, *times = _times(caller, func, programs, given, sizes, tails)
    except Error as error:
        whole, times = None, [None] * len(nests)
        notes.append(f"Nothing was timed: {error}")
        if caller.compiled.checks and not (args or keywords):
            notes.append("The data was made up; pass arguments as for a call, with indices that are valid.")
    reasons, serial, stages = (
        reasons_for(sch, target),
        serial_nests(func),
        [],
    )
    for nest, program, seconds in zip(nests, programs, times):
        blocks, own = _names((nest,)), phases(program).run if once else program
        shape = _cpu_shape(own, target) if target.kind == "cpu" else _gpu_shape(nest)
        passed_over = tuple(reason for reason in reasons if {reason.block, f"{reason.block}_update"} & {*blocks})
        seconds_at_ends, bound = limit(own, target)
        own_least = least if len(nests) == 1 else Limit(share * seconds_at_ends, bound)
        stages.append(Stage(blocks, seconds, *shape, own_least, passed_over, serial.get(nest)))
    return Explanation(sch, target, whole, least, tuple(stages), _names(once), tuple(notes))


def _names(body: Body) -> tuple[str, ...]:
    return tuple(dict.fromkeys(definition.name for definition in definitions(body)))


def _alone(func: PrimFunc, nests: Body, once: Body) -> PrimFunc:
    """A program of some nests, after those that pack weights. What it shares with the others becomes a parameter."""
    others = tuple(stmt for stmt in func.root.body if stmt not in (*nests, *once))
    own, packed, theirs = ({access.buffer for access in accesses(body)} for body in (nests, once, others))
    shared = tuple(buffer for buffer in func.root.allocs if buffer in (own & theirs) - packed)
    attrs = {key: value for key, value in func.root.attrs.items() if key != VARIANTS}
    root = replace(
        func.root, body=(*once, *nests), allocs=tuple(b for b in func.root.allocs if b not in shared), attrs=attrs
    )
    return replace(func, buffers=(*func.buffers, *shared), root=root, scheduled_from=None)


def _given(caller: Caller, args: tuple[object, ...], keywords: Mapping[str, object]) -> dict[int, Array]:
    """Copies of the arguments, and of the bound ones that the kernel still holds, by position."""
    func = caller.func
    arrays = {at: Parameter(func, at).placed(memory) for at, memory in caller.bound.memory.items() if memory.size}
    for parameter, arg in zip(caller.parameters, bind(caller.params, args, keywords) if args or keywords else ()):
        if arg is not None:
            view = parameter.view(on_host(parameter.name, arg) if isinstance(caller, DeviceCaller) else arg)
            arrays[parameter.position] = parameter.placed(parameter.memory_with(view))
    return arrays


def _times(
    caller: Caller,
    func: PrimFunc,
    programs: list[PrimFunc],
    given: Mapping[Buffer, Array],
    sizes: Mapping[Size, int],
    tails: list[PrimFunc],
) -> list[float | None]:
    """The seconds of the whole kernel, and then of each of the programs."""
    target, arrays, rng = caller.compiled.target, dict[Buffer, Any](), np.random.default_rng(0)
    on_device = cupy().asarray if target.kind == "cuda" else np.asarray

    def argument(parameter: Parameter, buffer: Buffer) -> Any:
        if buffer not in arrays:
            # Floats near 1 are safe to divide by, and 0 is the likeliest integer to be a valid index.
            made_up = dtypes.is_float(buffer.dtype) and parameter.role != "output" and buffer not in given
            values = rng.random(parameter.shape, np.float32) + 0.5 if made_up else given.get(buffer, 0)
            array = parameter.placed(parameter.memory_with(np.asarray(values)))
            arrays[buffer] = array if parameter.is_scalar else on_device(array)
        return arrays[buffer]

    def timed(each: Caller, program: PrimFunc) -> float:
        args = tuple(argument(parameter, program.buffers[parameter.position]) for parameter in each.parameters)
        each.time(args, 1)
        repeats = int(SAMPLE_SECONDS / max(each.time(args, 1), SAMPLE_SECONDS / MAX_REPEATS)) or 1
        return median(each.time(args, repeats) for _ in range(SAMPLES)) / repeats

    whole = timed(caller, func)
    if len(programs) == 1:
        return [whole, whole]
    alone = [timed(_caller(program, target, sizes), program) for program in programs]  # which also fills the arrays
    rests = [whole, *(timed(_caller(program, target, sizes), program) for program in tails), 0]
    return [whole, *([max(longer - shorter, 0) for longer, shorter in pairwise(rests)] if tails else alone)]


def _caller(func: PrimFunc, target: Target, sizes: Mapping[Size, int]) -> Caller:
    code = compile_func(func, target)
    caller = (
        HostCaller(func, code, NOTHING_BOUND)
        if isinstance(code, CpuCompiled)
        else DeviceCaller(func, code, NOTHING_BOUND)
    )
    return caller.at(tuple(sizes[size] for size in size_variables(func)))


def _cpu_shape(func: PrimFunc, target: Target) -> tuple[int, int]:
    """Threads and lanes as lowering leaves them, since it vectorises loops of its own accord."""
    body = run_passes(func, target, PASSES).root.body
    parallel = [loop for loop in loops_in(body) if loop.kind == "parallel"]
    threads = [size.threads(loop, target) for loop in parallel]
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
