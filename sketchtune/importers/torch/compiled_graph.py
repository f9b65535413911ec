"""One ATen graph over its lifetime: it is compiled at its first call, and again when its weights or sizes need that.

Dynamo shares a graph between the instances of a class, so there is a plan for each set of weights that is alive. A
weight that keeps changing is not worth packing, and becomes an input like any other until it has come to rest.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from sketchtune.errors import Error
from sketchtune.importers.torch.options import Options
from sketchtune.importers.torch.plan import make_plan
from sketchtune.importers.torch.sizes import Sizes, Symbols
from sketchtune.importers.torch.weights import Snapshot, stamps
from sketchtune.runtime.pytorch.threads import share_threads

_log = logging.getLogger(__name__)

# Calls. Packing costs about as much as it saves in this many, and a weight that lasts as long is taken to be at rest.
REST = 32
# In quick succession, after which a weight is no longer packed. One alone may be the loading of a checkpoint.
CHANGES = 2


class _Packed:
    """A plan, and the state of the weights that it holds. The plan goes as soon as one of those is freed."""

    def __init__(
        self, run: Callable[..., Any], positions: Sequence[int], weights: Sequence[torch.Tensor], references: int
    ) -> None:
        held = self.held = [run]
        self.positions, self.calls = positions, 0
        self.snapshot = Snapshot(weights, references, held.clear)


class CompiledGraph:
    def __init__(self, module: GraphModule, weights: Sequence[int], options: Options, references: int = 0) -> None:
        """`weights` are the positions of the arguments that may be packed. A call holds `references` to each."""
        self._module, self._weights, self._options, self._references = module, weights, options, references
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._symbols, self._sizes = Symbols(module.graph), Sizes({})
        self._steady, self._changes = list(weights), Counter[int]()
        self._plans: dict[tuple[int, ...], _Packed] = {}  # by the addresses of the steady weights
        self._resting: dict[int, object] = {}  # the stamps that the other weights had some calls ago
        self._calls, self._tuned = 0, set[Any]()
        self._lock = threading.Lock()

    def boxed(self) -> Callable[[list[Any]], Any]:
        """Return the graph as a function of one list of arguments, which is what AOTAutograd calls."""

        def call(args: list[Any]) -> Any:
            share_threads()
            with self._lock:
                sizes, run = self._sizes_of(args), self._plan_for(args)
            try:
                return run(sizes, *args)
            except Error as error:
                cause = str(error)
            # The graph changes nothing, so PyTorch can run it again, and raise its own exception for a bad index.
            results = self._module(*args)
            _log.warning("a call was left to PyTorch: %s", cause)
            return results

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    def _sizes_of(self, args: Sequence[Any]) -> list[int]:
        """Return the values of the symbols that have ranges, after widening those if need be."""
        values = self._symbols.values(args)
        if (sizes := self._symbols.covering(values, self._sizes if self._calls else None)) is not self._sizes:
            for symbol, covered in sizes.ranges.items():
                _log.info("the size %s has the range %d..%d", symbol, covered[0], covered[-1])
            self._sizes, self._tuned = sizes, set()
            self._plans.clear()
        return [values[symbol] for symbol in sizes.ranges]

    def _plan_for(self, args: Sequence[Any]) -> Callable[..., Any]:
        self._calls += 1
        if self._calls % REST == 0 and len(self._steady) < len(self._weights):
            self._take_back_rested(args)
        weights = [args[at] for at in self._steady]
        addresses = tuple(map(torch.Tensor.const_data_ptr, weights))
        if (packed := self._plans.get(addresses)) and (held := packed.held[:]):
            if not (changed := packed.snapshot.changed(weights)):
                packed.calls += 1
                return held[0]
            self._drop(addresses, changed)
        return self._new_plan(args)

    def _new_plan(self, args: Sequence[Any]) -> Callable[..., Any]:
        for addresses, packed in list(self._plans.items()):
            if freed := packed.snapshot.freed():
                self._drop(addresses, freed)
        watched = self._stamps(args, [at for at in self._steady if self._changes[at] < CHANGES])
        self._pack_only([at for at, stamp in watched.items() if stamp])
        frozen, kind = {self._placeholders[at]: args[at] for at in self._steady}, tuple(self._steady)
        run = make_plan(self._module, frozen, self._sizes, self._options, kind not in self._tuned).run
        self._tuned.add(kind)
        weights = list(frozen.values())
        self._plans[tuple(map(torch.Tensor.const_data_ptr, weights))] = _Packed(
            run, self._steady, weights, self._references
        )
        return run

    def _drop(self, addresses: tuple[int, ...], changed: Sequence[int]) -> None:
        packed = self._plans.pop(addresses)
        for at in changed:
            position = packed.positions[at]
            self._changes[position] = self._changes[position] + 1 if packed.calls < REST else 0

    def _take_back_rested(self, args: Sequence[Any]) -> None:
        steady = set(self._steady)
        others = self._stamps(args, [at for at in self._weights if at not in steady])
        rested = {at for at, now in others.items() if now and now is self._resting.get(at)}
        self._resting = others
        for at in rested:
            del self._changes[at]
        self._pack_only(sorted(steady | rested))

    def _stamps(self, args: Sequence[Any], positions: Sequence[int]) -> dict[int, object]:
        return dict(zip(positions, stamps([args[at] for at in positions], self._references)))

    def _pack_only(self, positions: list[int]) -> None:
        if positions != self._steady:
            message = (
                "%d of %d weights are packed; any other changes often, or may be written without PyTorch's knowing"
            )
            _log.info(message, len(positions), len(self._weights))
            self._steady = positions
            self._plans.clear()
