"""A plan as instructions for the native loop of loop.ll, which works on one array of 64-bit registers.

Each value of the plan has the register with its number. The caller fills in the addresses and the inputs' extents, runs
`measure`, which computes the values and the ports' shapes, and then `run`, which calls the kernels.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sketchtune.runtime.model.plan import OPERATIONS, Copy, InputSize, Place, Plan, Port, Step

# Every instruction is four numbers: its opcode, and then the registers d, a and b. loop.ll says what each does.
_INSTRUCTIONS = "stop", *OPERATIONS, "load", "store", "require", "clear", "copy", "call", "clock"
OPCODES = {name: code for code, name in enumerate(_INSTRUCTIONS)}


class PortRegisters(NamedTuple):
    """The registers of a %port in call.ll, which lie in this order."""

    address: int
    nbytes: int
    dtype: int
    rank: int
    shape: range  # what the sizes make it
    given: range  # of an input, the shape that it has


class Bytecode:
    """If `timed`, `run` also reads the clock into the registers `clocks`, at its start and after each step.

    It then leaves the state's counters as they were, so that the call can be repeated.
    """

    def __init__(self, plan: Plan, weights: int, kernels: int, timed: bool = False) -> None:
        self.registers = [a if operation == "const" else 0 for operation, a, _ in plan.values]  # as they start
        self._zero, self.activations, self.scratch, self.state = self._reserve(4)
        self.weights, self.kernels = self._reserve(weights), self._reserve(kernels)
        self.clocks = self._reserve((len(plan.steps) + 1) * timed)
        self.inputs, self.outputs = list(map(self._port, plan.inputs)), list(map(self._port, plan.outputs))
        # What a "call" passes: the number of the step, the workspace, and then the kernel's `args`.
        self._frame = self._reserve(2 + max((len(step.arguments) + len(step.sizes) for step in plan.steps), default=0))
        self._copied = self._reserve(4)  # what a "copy" takes: its destination, its pitch, its pieces and its source
        self._code: list[int] = []
        self.measure, self.run = self._measure(plan), self._run(plan)

    def _measure(self, plan: Plan) -> list[int]:
        for value, (operation, a, b) in enumerate(plan.values):
            if operation == "size":
                self._read(value, plan.sizes[a])
            elif operation == "counter":
                self._emit("load", value, self.state, self._constant(a))
            elif operation in OPERATIONS:
                self._emit(operation, value, a, b)
        for port, registers in zip((*plan.inputs, *plan.outputs), (*self.inputs, *self.outputs)):
            self._move((registers.nbytes, *registers.shape), (port.nbytes, *port.shape))
        return self._finished()

    def _read(self, value: int, size: InputSize) -> None:
        """Set a size to a value in its range. If none gives the input's extent, the input's shapes then differ."""
        extents = size.extents
        self._move([value], [self.inputs[size.input].given[size.axis]])
        operations = [("add", -extents.start), ("floordiv", extents.step), ("max", 0), ("min", len(extents) - 1)]
        for operation, number in (*operations, ("mul", size.step), ("add", size.lo)):
            self._emit(operation, value, value, self._constant(number))

    def _run(self, plan: Plan) -> list[int]:
        self._move([self._frame[1]], [self.scratch])
        for number, requirement in enumerate(plan.state.requirements):
            self._emit("require", 0, requirement.zero, self._constant(~number))
        copies: defaultdict[int, list[Copy]] = defaultdict(list)
        for copy in plan.copies:
            copies[copy.before].append(copy)
        self._clock(0)
        self._copy(copies[0])
        for number, step in enumerate(plan.steps):
            self._step(number, step)
            self._copy(copies[number + 1])
            self._clock(number + 1)
        for number, counter in enumerate(() if self.clocks else plan.state.counters):
            self._emit("store", counter.next, self.state, self._constant(number))
        return self._finished()

    def _copy(self, copies: Iterable[Copy]) -> None:
        to, pitch, pieces, source = self._copied
        for copy in copies:
            self._address(to, copy.to)
            self._address(source, copy.source)
            self._move([pitch, pieces], [copy.pitch, copy.pieces])
            self._emit("copy", to, source, copy.nbytes)

    def _step(self, number: int, step: Step) -> None:
        args = self._frame[2:]
        for register, place in zip(args, step.arguments):
            self._address(register, place)
        self._move([self._frame[0], *args[len(step.arguments) :]], [self._constant(number), *step.sizes])
        for position, nbytes in step.cleared:
            self._emit("clear", args[position], nbytes)
        packed = self._zero if step.packed is None else self.weights[step.packed]
        self._emit("call", self._frame[0], self.kernels[step.kernel], packed)

    def _address(self, register: int, place: Place | None) -> None:
        match place:
            case None:
                self._move([register], [self._zero])
            case Place("activation", offset):
                self._emit("add", register, self.activations, offset)
            case Place("state", offset):
                self._emit("add", register, self.state, offset)
            case Place("weight", at):
                self._move([register], [self.weights[at]])
            case Place(kind, at):
                self._move([register], [(self.inputs if kind == "input" else self.outputs)[at].address])

    def _clock(self, number: int) -> None:
        if self.clocks:
            self._emit("clock", self.clocks[number])

    def _port(self, port: Port) -> PortRegisters:
        address, nbytes, dtype = self._reserve(3)
        rank = len(port.shape)
        return PortRegisters(address, nbytes, dtype, self._constant(rank), self._reserve(rank), self._reserve(rank))

    def _reserve(self, count: int) -> range:
        self.registers += [0] * count
        return range(len(self.registers) - count, len(self.registers))

    def _constant(self, number: int) -> int:
        self.registers.append(number)
        return len(self.registers) - 1

    def _move(self, registers: Iterable[int], sources: Iterable[int]) -> None:
        for register, source in zip(registers, sources):
            self._emit("add", register, source, self._zero)

    def _emit(self, operation: str, d: int = 0, a: int = 0, b: int = 0) -> None:
        self._code += OPCODES[operation], d, a, b

    def _finished(self) -> list[int]:
        self._emit("stop")
        code, self._code = self._code, []
        return code
