"""Reading an ONNX model into a graph. The `onnx` package is loaded only when one is read."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from sketchtune.errors import Error, needs_memory
from sketchtune.forks import no_fork
from sketchtune.language.func import PrimFunc
from sketchtune.models.graph import Graph
from sketchtune.models.model import Model
from sketchtune.models.state import with_state
from sketchtune.paths import path_of
from sketchtune.runtime.model.file import is_saved_model

Shapes = Mapping[str, Sequence[int | range | str] | int | range | str]  # by the name of an input, or of a size


def read_onnx(
    path: str | os.PathLike[str],
    shapes: Shapes | None = None,
    operators: Mapping[str, Callable[..., Any] | PrimFunc] | None = None,
) -> Graph:
    """Read a model's graph, with these shapes for its inputs and these implementations in place of the library's."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a model is given by the path of its file, not as {type(path).__name__}; save it first")
    if is_saved_model(path := path_of(path, "from_onnx")):
        raise Error(f"{path} is a saved model, which is compiled already; give its ONNX file, or use sketchtune.load")
    if not isinstance(shapes, Mapping | None):
        raise Error(f"shapes must be a dict by input name, such as {{'input': (1, 3, 224, 224)}}, not {shapes!r}")
    if not isinstance(operators, Mapping | None):
        raise Error(f"operators must be a dict by operator type, such as {{'Conv': my_conv}}, not {operators!r}")
    if not find_spec("onnx"):
        raise Error("reading a model needs the onnx package; install it with pip install onnx")
    from sketchtune.importers.onnx.convert import convert

    return convert(os.fspath(path), shapes or {}, operators or {})


def from_onnx(
    path: str | os.PathLike[str],
    shapes: Shapes | None = None,
    operators: Mapping[str, Any] | None = None,
    *,
    state: Mapping[str, str] | None = None,
    winograd: bool = True,
) -> Model:
    """Read a model. `shapes` give each dynamic size a number or a `range`, by its own name or in its input's shape.

    `operators` are your own, by ONNX's names.
    `state` gives some inputs the output that feeds them in the next call, such as a decoder's cache.
    Without `winograd`, every convolution is the direct sum, which rounds less and needs less memory.
    """
    with needs_memory("read the model"), no_fork():  # Reading imports parts of onnx as it goes.
        graph = read_onnx(path, shapes, operators)
        return Model(graph if state is None else with_state(graph, state), winograd)
