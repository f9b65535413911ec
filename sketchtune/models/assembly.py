"""Putting a lowered model and its kernels together, as the plan and the weights that the runtime takes."""

from collections.abc import Mapping
from itertools import accumulate

from sketchtune.analysis.flops import flops
from sketchtune.api import Built
from sketchtune.builder import CpuCompiled
from sketchtune.ir.expr import Buffer
from sketchtune.ir.sizes import size_of
from sketchtune.ir.tensor_type import TensorType
from sketchtune.language.func import PrimFunc
from sketchtune.models import memory
from sketchtune.models.carrying import Carried
from sketchtune.models.formulas import Append, Call, Program
from sketchtune.models.graph import Graph
from sketchtune.models.state import growth
from sketchtune.models.values import Values
from sketchtune.models.weights import Weights
from sketchtune.runtime.model.plan import Copy, LayerTime, Parts, Place, Plan, Port, Recipe, Step
from sketchtune.target import Target


def assemble(graph: Graph, program: Program, built: Mapping[PrimFunc, Built], target: Target) -> Parts:
    """Return a model's parts. Its kernels are numbered in the order of `built`."""
    inputs, outputs = graph.signature()
    values = Values(inputs, growth(graph))
    carried = Carried(graph, program, values)
    input_ports, output_ports = ([_port(*each, values) for each in types.items()] for types in (inputs, outputs))
    on_cpu = {call: k for call in program.calls if isinstance(k := built[call.func].compiled, CpuCompiled)}
    block = memory.place(program, values, {call: kernel.scratch_bytes for call, kernel in on_cpu.items()})
    owners = memory.owners_of(program)
    weights = Weights(program.constants, sum(kernel.packed_bytes for kernel in on_cpu.values()))
    places = {buffer: Place("activation", offset) for buffer, offset in block.offsets.items()}
    places |= {program.inputs[name]: Place("input", n) for n, name in enumerate(inputs)} | carried.places
    numbers, fed = {func: n for n, func in enumerate(built)}, set(program.inputs.values())

    def place_of(buffer: Buffer) -> Place:
        return Place("weight", weights.plain(buffer)) if buffer in program.constants else places[buffer]

    copies, one = [], values.constant(1)
    for name, to in ({name: Place("output", n) for n, name in enumerate(outputs)} | carried.next_places).items():
        buffer = owners.get(output := program.outputs[name], output)
        if buffer not in places and buffer not in program.constants:
            places[buffer] = to
        elif place_of(buffer) != to:
            nbytes = values.nbytes(output.shape, output.dtype)
            copies.append(Copy(len(program.calls), to, place_of(buffer), one, nbytes, nbytes))
    calls = accumulate(isinstance(step, Call) for step in program.steps)
    copies[:0] = [
        _appended(step, before, places[step.source], place_of(owners.get(step.rows, step.rows)), values)
        for step, before in zip(program.steps, calls)
        if isinstance(step, Append)
    ]

    def step_of(call: Call) -> Step:
        kernel, node, given = built[call.func].compiled, call.nodes[0].name, call.inputs + call.outputs
        arguments = [owners.get(buffer, buffer) for buffer in given]
        names = [repr(b.name) if b in program.constants or b in fed else f"a tensor at node {node!r}" for b in given]
        packed, unread = None, set[int]()
        if isinstance(kernel, CpuCompiled):
            packed = weights.packed(kernel, arguments, names) if kernel.packed_bytes else None
            unread = {at for at, b in enumerate(arguments) if b in program.constants and at not in kernel.run_reads}
        cleared = range(len(call.inputs), len(given)) if call.clears else ()
        operators = tuple(node.operator for node in call.nodes)
        return Step(
            numbers[call.func],
            [None if at in unread else place_of(buffer) for at, buffer in enumerate(arguments)],
            [values.of(size) for size in call.sizes],
            packed,
            [(at, values.nbytes(given[at].shape, given[at].dtype)) for at in cleared],
            names,
            LayerTime(node, operators, call.func.name, built[call.func].origin, 0.0, flops(call.func)),
            on_cpu[call].scratch_bytes if call in on_cpu else 0,
        )

    steps = list(map(step_of, program.calls))
    plan = Plan(
        values.sizes,
        values.definitions,
        input_ports,
        output_ports,
        steps,
        copies,
        block.nbytes,
        block.most_bytes,
        carried.state,
    )
    recipes = [Recipe(func.script(), each.trace.as_json()) for func, each in built.items()]
    return Parts(target.as_json(), plan, recipes, weights.arrays)


def _appended(step: Append, before: int, cache: Place, rows: Place, values: Values) -> Copy:
    shape, dtype = step.source.shape, step.source.dtype
    skipped = values.apply("mul", values.of(step.start), values.nbytes(shape[step.dim + 1 :], dtype))
    to = Place("state", values.apply("add", cache.at, skipped))
    count = values.folded("mul", [values.of(size_of(extent)) for extent in shape[: step.dim]], 1)
    nbytes, pitch = (values.nbytes(own[step.dim :], dtype) for own in (step.rows.shape, shape))
    return Copy(before, to, rows, count, nbytes, pitch)


def _port(name: str, kind: TensorType, values: Values) -> Port:
    shape = [values.of(size_of(extent)) for extent in kind.shape]
    return Port(name, kind.dtype, shape, values.nbytes(kind.shape, kind.dtype))
