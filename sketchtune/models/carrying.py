"""The part of a plan that carries state from call to call: its counters, where it lies, and what a call requires."""

from sketchtune.ir.expr import Buffer
from sketchtune.models.dims import bounds, index_of, sizes_in
from sketchtune.models.formulas import Program
from sketchtune.models.graph import Graph
from sketchtune.models.memory import ALIGNMENT, owners_of
from sketchtune.models.state import growth
from sketchtune.models.values import Values
from sketchtune.runtime.model.plan import Counter, Place, Requirement, State, Value


class Carried:
    """`places` has where a call finds each state's input, and `next_places` where it leaves each one's output."""

    def __init__(self, graph: Graph, program: Program, values: Values) -> None:
        self._values = values
        self._counters: list[Counter] = []
        self._requirements: list[Requirement] = []
        self.places: dict[Buffer, Place] = {}
        self.next_places: dict[str, Place] = {}
        self._nbytes = 0
        if graph.state:
            self._count_rows(graph)
            # The turn is 0 at the start, and then 1 and 2 by turns.
            turn = values.counter(len(self._counters))
            is_odd = values.apply("floormod", turn, values.constant(2))
            self._counters.append(Counter("turn", 2, values.apply("add", is_odd, values.constant(1))))
            self._hold_sizes(graph, turn)
            self._reserve(8 * len(self._counters))
            self._place(graph, program, is_odd)

    @property
    def state(self) -> State:
        return State(self._counters, self._requirements, self._nbytes)

    def _count_rows(self, graph: Graph) -> None:
        values, growing = self._values, growth(graph)
        for number, (size, (before, _)) in enumerate(growing.items()):
            values.define(size, values.apply("add", values.counter(number), values.constant(-index_of(before).const)))
        for number, (before, after) in enumerate(growing.values()):
            most, following = bounds(before)[1], values.of(index_of(after))
            self._counters.append(Counter(str(before), most, following))
            excess = values.apply("max", values.apply("add", following, values.constant(-most)), values.constant(0))
            message: list[str | Value] = [
                f"the state is full: {before} is ",
                values.counter(number),
                ", and this call would make it ",
            ]
            message += [following, f", but its range ends at {most}; call reset(), or give it a longer range"]
            self._requirements.append(Requirement(excess, message))

    def _hold_sizes(self, graph: Graph, turn: Value) -> None:
        """Require that the state's other sizes, such as a batch, stay those of the first call."""
        values, growing = self._values, growth(graph)
        dims = [dim for name in graph.state for dim in graph.types[name].dims]
        for size in (size for size in sizes_in(*dims) if size not in growing):
            last, now = values.counter(len(self._counters)), values.of(size.index)
            self._counters.append(Counter(f"last {size.name}", size.hi, now))
            change = values.apply("add", now, values.apply("mul", last, values.constant(-1)))
            message: list[str | Value] = [
                f"{size.name} is ",
                now,
                " in this call, but ",
                last,
                " in the state; call reset() first",
            ]
            self._requirements.append(Requirement(values.apply("mul", change, turn), message))

    def _place(self, graph: Graph, program: Program, is_odd: Value) -> None:
        values, owners = self._values, owners_of(program)
        for old, new in graph.state.items():
            before, after = program.inputs[old], program.outputs[new]
            first = self._reserve(nbytes := max(before.nbytes, after.nbytes))
            here = there = values.constant(first)
            if owners.get(after, after) is not before:
                second = self._reserve(nbytes)
                here, there = (
                    values.apply("add", values.constant(a), values.apply("mul", is_odd, values.constant(b - a)))
                    for a, b in ((first, second), (second, first))
                )
            self.places[before], self.next_places[new] = Place("state", here), Place("state", there)

    def _reserve(self, nbytes: int) -> int:
        start, self._nbytes = self._nbytes, self._nbytes + nbytes + -nbytes % ALIGNMENT
        return start
