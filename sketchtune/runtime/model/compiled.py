"""A model that is ready to run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from sketchtune.errors import Error, needs_memory
from sketchtune.forks import no_fork
from sketchtune.paths import path_of
from sketchtune.runtime.model import file
from sketchtune.runtime.model.host import HostSequence
from sketchtune.runtime.model.plan import LayerTime
from sketchtune.runtime.model.sequence import KernelSequence, Memory
from sketchtune.runtime.native import runtime
from sketchtune.runtime.processor import has_instructions
from sketchtune.runtime.pytorch import starts_with_a_tensor
from sketchtune.target import Target

if TYPE_CHECKING:
    from sketchtune.ir.tensor_type import TensorType

    Types = tuple[Mapping[str, TensorType], Mapping[str, TensorType]]


class CompiledModel:
    """A compiled model. Call it with the inputs by name, as keywords or in a dict, to get a dict of new arrays.

    It may be called from several threads at once; if it has state, they take turns. It keeps no more of the `Model`
    than the weights that it reads.

    If its first input is a PyTorch tensor, so are the outputs, and PyTorch's threads or current stream do the work.
    """

    def __init__(self, sequence: KernelSequence, target: Mapping[str, Any], types: Types | None = None) -> None:
        """Without the `types` of the inputs and the outputs, they are read from the plan when first asked for."""
        self._sequence, self._target, self._known_types = sequence, target, types
        self._input_names = dict.fromkeys(port.name for port in sequence.plan.inputs).keys()
        self._output_names = [port.name for port in sequence.plan.outputs]
        self._has_state, self._turn = bool(sequence.plan.state.nbytes), Lock()
        self._memory: Memory | None = None  # until the first call

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        return self._types()[0]

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        return self._types()[1]

    @property
    def target(self) -> Target:
        return Target.from_json(self._target)

    def _types(self) -> Types:
        if self._known_types is None:
            with no_fork():
                from sketchtune.runtime.model.shapes import Shapes

            shapes = Shapes(self._sequence.plan)
            self._known_types = shapes.inputs, shapes.outputs
        return self._known_types

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, *more: object, **named: Any) -> dict[str, Any]:
        if more:
            raise Error(f"a model takes its inputs by name, not as {1 + len(more)} arguments; {_usage(self.inputs)}")
        given = named if inputs is None else None if named else inputs
        if type(given) is dict and given.keys() == self._input_names:
            arrays = tuple(map(given.__getitem__, self._input_names))
        else:
            arrays = in_order(self.inputs, inputs, named)
        if (arrays and type(arrays[0]) is np.ndarray) or not starts_with_a_tensor(arrays):
            return dict(zip(self._output_names, self._run(arrays)))
        return dict(zip(self._output_names, _on_tensors()(self._run, arrays, self._target["kind"] == "cpu")))

    def _run(self, arrays: tuple[Any, ...]) -> Sequence[Any]:
        try:
            if not self._has_state:
                return self._sequence.run(arrays, None)
            with self._turn:
                return self._sequence.run(arrays, self._state())
        except MemoryError:
            with needs_memory("run the model"):  # Around the call, this would take longer than all the rest.
                raise

    def reset(self) -> None:
        """Start the state again, empty or zero, and give its memory back."""
        with self._turn:
            self._memory = None

    def session(self) -> CompiledModel:
        """Return the same model with a new state of its own. They share the code and the weights."""
        return CompiledModel(self._sequence, self._target, self._known_types)

    def _state(self) -> Memory | None:
        if self._has_state and not self._memory:
            self._memory = self._sequence.new_memory()
        return self._memory

    @needs_memory("profile the model")
    def profile(self, inputs: Mapping[str, Any] | None = None) -> list[LayerTime]:
        """Return the time of each layer within the running model, in order. An input that is left out is all ones.

        A size that no given input has is at the upper end of its range. The state stays as it is.
        """
        with no_fork():
            from sketchtune.runtime.model.profile import ones_beside, profile

        given = _by_name(self.inputs, inputs)
        with self._turn:
            ones = ones_beside(self._sequence.plan, given, state := self._state())
            return profile(self._sequence, in_order(self.inputs, given, ones), state)

    @needs_memory("save the model")
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, for `sketchtune.load`. If that fails, a file that was there stays as it was."""
        file.save(self._sequence.parts(), self._sequence.codes, path_of(path, "save"))

    @needs_memory("export the model")
    @no_fork()
    def export(self, path: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
        """Write the C function `int name(inputs, outputs, sizes)`, with the weights, to a .so or .o file.

        Its header goes beside it, and both paths are returned. The name is the file's unless given.
        """
        from sketchtune.runtime.export import export_model

        return export_model(self._sequence, path_of(path, "export"), name)

    @needs_memory("pickle the model")
    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (file.as_bytes(self._sequence.parts(), self._sequence.codes),)

    def __repr__(self) -> str:
        return f"<CompiledModel({', '.join(self._input_names)}) -> {', '.join(self._output_names)} for {self.target}>"


@cache
@no_fork()
def _on_tensors() -> Callable[..., list[Any]]:
    from sketchtune.runtime.pytorch.models import on_tensors

    return on_tensors


@needs_memory("load the model")
def load(path: str | os.PathLike[str]) -> CompiledModel:
    """Load a model that `save` wrote. The file holds code that will run, so trust it as you would a library."""
    return _loaded(file.read(path_of(path, "load")))


@needs_memory("unpickle the model")
def restore(data: bytes) -> CompiledModel:
    """The entry point that a pickled model names."""
    return _loaded(file.from_bytes(data))


def _loaded(saved: file.Saved) -> CompiledModel:
    parts, native = saved
    if native and has_instructions(native.check):
        runtime(native.runtime)
        return CompiledModel(HostSequence(parts, native.kernels), parts.target)
    with no_fork():
        from sketchtune.runtime.model.building import built_again, sequence_of

        parts = parts._replace(target=Target(parts.target["kind"]).as_json())
        return CompiledModel(sequence_of(parts, built_again(parts)), parts.target)


def in_order(types: Mapping[str, TensorType], inputs: object, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return a model's inputs in the order of `types`, given a dict of them and keywords."""
    given = {**(inputs := _by_name(types, inputs)), **named}
    if twice := [name for name in named if name in inputs]:
        raise Error(f"input {twice[0]!r} is given twice, in the dict and as a keyword; give it once")
    if given.keys() != types.keys():
        unknown = [f"there is no input {name!r}" for name in given if name not in types]
        missing = [f"input {name!r} is missing" for name in types if name not in given]
        raise Error(f"{', '.join(unknown + missing)}; {_usage(types)}")
    return tuple(given[name] for name in types)


def _by_name(types: Mapping[str, TensorType], inputs: object) -> Mapping[str, Any]:
    if inputs is None or isinstance(inputs, Mapping):
        return inputs or {}
    raise Error(f"a model takes its inputs by name, not a bare {type(inputs).__name__}; {_usage(types)}")


def _usage(types: Mapping[str, TensorType]) -> str:
    entries = (f"{name!r}: {kind.dtype} {kind.ranges}" for name, kind in types.items())
    return f"pass {{{', '.join(entries)}}}"
