"""What `torch.compile(..., options=)` may hold, and tuning and compiling the parts of a graph with it."""

import inspect
import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sketchtune import api
from sketchtune.errors import Error
from sketchtune.models.graph import Graph
from sketchtune.models.model import Model
from sketchtune.target import Target
from sketchtune.tuner.budget import Budget

_log = logging.getLogger(__name__)

_OF_TUNING = [name for name in inspect.signature(api.tune).parameters if name not in ("func", "name", "inputs")]
_KNOWN = sorted([*_OF_TUNING, "strict", "winograd"])


class Options:
    def __init__(self, given: Mapping[str, Any]) -> None:
        if unknown := [name for name in given if name not in _KNOWN]:
            raise Error(f"there is no option {unknown[0]!r}; the options are {', '.join(_KNOWN)}")
        if Target.of(given.get("target", "cpu")).kind != "cpu":
            raise Error("torch.compile makes kernels only for the CPU; for a GPU, use sketchtune.from_torch")
        Budget(given.get("trials"), given.get("time_limit"))  # refuses a bad one before anything is traced
        self.is_strict = bool(given.get("strict"))
        self._winograd = given.get("winograd", True)
        self._tuning = {name: value for name, value in given.items() if name in _OF_TUNING}
        self._compiling = {name: given[name] for name in ("target", "database", "strict") if name in given}

    def tune(self, graphs: Sequence[Graph]) -> None:
        """Tune the workloads of all these graphs on one budget, if there is one. No two may share a name."""
        if not graphs or all(self._tuning.get(limit) is None for limit in ("trials", "time_limit")):
            return
        try:
            Model(_side_by_side(graphs), self._winograd).tune(**self._tuning)
        except Error as error:
            if self.is_strict or not any(error.result or ()):
                raise
            _log.warning("some workloads could not be tuned, and get guesses: %s", error)

    def compile(self, graph: Graph) -> Any:
        with warnings.catch_warnings(record=True, action="always") as notices:  # Here a guess is the usual case.
            compiled = Model(graph, self._winograd).compile(**self._compiling)
        for notice in notices:
            _log.info("%s", notice.message)
        return compiled

    def nodes_without_kernel(self, graph: Graph) -> set[str]:
        """Return the names of the nodes whose workloads cannot be compiled, as far as the graph can be lowered."""
        names = set[str]()
        with suppress(Error), warnings.catch_warnings(action="ignore"):
            for workload in Model(graph, self._winograd).workloads:
                try:
                    api.compile(workload.func, **self._compiling)
                except Error:
                    names.update(node.name for layer in workload.layers for node in layer.nodes)
        return names


def _side_by_side(graphs: Sequence[Graph]) -> Graph:
    return Graph(
        tuple(name for graph in graphs for name in graph.inputs),
        tuple(name for graph in graphs for name in graph.outputs),
        tuple(node for graph in graphs for node in graph.nodes),
        {name: kind for graph in graphs for name, kind in graph.types.items()},
        {name: constant for graph in graphs for name, constant in graph.constants.items()},
    )
