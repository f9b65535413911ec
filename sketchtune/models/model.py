"""A whole model: its workloads, tuning them on one budget, and putting their kernels together."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from sketchtune import api
from sketchtune.analysis.constants import layout_free
from sketchtune.api import DEFAULT_DATABASE, DatabaseLike, TuneResult
from sketchtune.errors import BudgetError, Error, needs_memory
from sketchtune.forks import no_fork
from sketchtune.language.func import PrimFunc
from sketchtune.models.assembly import assemble
from sketchtune.models.examples import workload_inputs
from sketchtune.models.formulas import Call, Program
from sketchtune.models.graph import Graph
from sketchtune.models.lower import lower
from sketchtune.runner.cpu import require_arch
from sketchtune.runner.options import ColdWeights
from sketchtune.runtime.model.building import sequence_of
from sketchtune.runtime.model.compiled import CompiledModel
from sketchtune.target import Target, spelt_out

TYPICAL_CPU, TYPICAL_GPU = "x86-64-v3", "sm_80"  # the archs that stand for their kinds in lowering


@dataclass(frozen=True)
class Workload:
    """A distinct kernel of a model. Its `layers` are its calls, each with the `nodes` whose work it does."""

    name: str
    func: PrimFunc = field(repr=False)
    layers: tuple[Call, ...] = field(repr=False)

    @property
    def count(self) -> int:
        """The number of times that one run of the model calls this workload."""
        return len(self.layers)


class Model:
    """A graph that can be tuned and compiled for any target.

    `inputs` and `outputs` give a shape and a dtype by name. `workloads` are a CPU's, in the order of their first call.
    """

    def __init__(self, graph: Graph, winograd: bool = True) -> None:
        self.inputs, self.outputs = graph.signature()
        self._graph, self._winograd = graph, winograd
        self._programs: dict[str, Program] = {}  # by kind of target
        self.workloads = self.workloads_for("cpu")

    def workloads_for(self, target: Target | str) -> tuple[Workload, ...]:
        """Return the workloads that `tune` and `compile` use for a target. A GPU's differ from a CPU's."""
        layers: dict[PrimFunc, list[Call]] = {}
        for call in self._program(target).calls:
            layers.setdefault(call.func, []).append(call)
        return tuple(Workload(func.name, func, tuple(calls)) for func, calls in layers.items())

    def tune(
        self,
        *,
        target: Target | str = "cpu",
        time_limit: float | None = None,
        database: DatabaseLike = DEFAULT_DATABASE,
        **options: Any,
    ) -> Sequence[TuneResult | None]:
        """Tune all workloads on one budget, each weighed by its count. It takes the options of `tune_many`.

        On a CPU they are timed with their weights as cold as the other layers leave them. `inputs` may be example
        inputs of the model, by name. A workload that the budget does not reach gets None, with a warning: `compile`
        makes a guess for it.
        """
        if own := sorted(options.keys() & {"weights", "names", "name"}):
            raise Error(f"a model gives its workloads their weights and names; leave out {own[0]}=")
        with needs_memory("tune the model"):
            program = self._program(target)
        if not isinstance(examples := options.get("inputs"), list | tuple | None):
            options["inputs"] = list(workload_inputs(program, self._graph, examples).values())
        if _kind_of(target) == "cpu" and not (options.get("runner") or options.get("cold_cache")):
            options["cold_cache"] = _cold_weights(program)
        counts = Counter(call.func for call in program.calls)
        options |= {"names": [func.name for func in counts], "time_limit": time_limit, "database": database}
        try:
            return api.tune_many(list(counts), counts.values(), target=target, **options)
        except BudgetError as stop:
            results: list[TuneResult | None] = stop.result
            untuned = f"{results.count(None)} of {len(results)} workloads"
            warnings.warn(f"the budget ended before {untuned} had a turn; tune again, or for longer", stacklevel=2)
            return results

    def compile(
        self,
        *,
        target: Target | str = "cpu",
        database: DatabaseLike = DEFAULT_DATABASE,
        strict: bool = False,
        inputs: Mapping[str, Any] | None = None,
    ) -> CompiledModel:
        """Compile the model, with the best record of each workload.

        Workloads without a record get a guess, with one warning for all of them; with `strict` that is an `Error`.
        Guesses are checked on what their layers get from `inputs`, example inputs of the model, or on random arrays.
        """
        target = Target.of(target)
        _require_runnable(target)
        with needs_memory("compile the model"):
            program = self._program(target)
            funcs = list(dict.fromkeys(call.func for call in program.calls))
            given = {} if inputs is None else workload_inputs(program, self._graph, inputs)
            cold = _cold_weights(program) if target.kind == "cpu" else None
            built = dict(zip(funcs, api.best_code(funcs, target, database, strict, given, cold)))
            parts = assemble(self._graph, program, built, target)
            sequence = sequence_of(parts, [each.compiled for each in built.values()])
            return CompiledModel(sequence, parts.target, (self.inputs, self.outputs))

    def _program(self, target: Target | str) -> Program:
        """Return the graph lowered for a target's kind.

        One arch stands for each kind. So the workloads are the same on every machine, and a cluster can tune them for
        a device that this machine lacks.
        """
        kind = _kind_of(target)
        typical = Target(kind, arch=TYPICAL_GPU if kind == "cuda" else TYPICAL_CPU)
        if typical.kind not in self._programs:
            self._programs[typical.kind] = lower(self._graph, typical, self._winograd)
        return self._programs[typical.kind]

    def __call__(self, *_inputs: object, **_named: object) -> NoReturn:
        raise Error("this model is not compiled yet; call what its .compile() returns")

    def __getstate__(self) -> NoReturn:
        raise Error("a model cannot be pickled before it is compiled; pickle or save what its .compile() returns")

    def __repr__(self) -> str:
        layers = sum(workload.count for workload in self.workloads)
        return f"<Model({', '.join(self.inputs)}) with {layers} layers of {len(self.workloads)} workloads>"


def _kind_of(target: Target | str) -> str:
    """Return a target's kind without asking this machine for such a device."""
    return spelt_out(target)[0] if isinstance(target, str) else Target.of(target).kind


def _require_runnable(target: Target) -> None:
    """Refuse a target that this machine cannot run, before anything is built."""
    if target.kind == "cpu":
        require_arch(target)
        return
    with no_fork():
        from sketchtune.runtime.cuda.device import require_device

    require_device(target)


def _cold_weights(program: Program) -> ColdWeights:
    return ColdWeights(sum(buffer.nbytes for call in program.calls for buffer in layout_free(call.func)))
