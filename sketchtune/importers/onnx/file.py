"""Reading an ONNX file, and the external weights that lie beside it."""

import io
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from sketchtune.errors import Error
from sketchtune.importers.onnx.dtypes import NAMES
from sketchtune.importers.onnx.wire import Initializer, read_model
from sketchtune.ir import dtypes

OLDEST_OPSET = 7  # before it, broadcasting had rules of its own


def load(path: str) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
    """Return the model with its weights taken out, and the weights by name."""
    try:
        with open(path, "rb") as file:
            model, initializers = read_model(file if file.seekable() else io.BytesIO(file.read()))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        model, initializers = onnx.ModelProto(), []
    # The opsets are written after the graph, so a file that happens to end between two fields lacks them.
    if not model.graph.output or not model.opset_import:
        size = os.path.getsize(path)
        raise Error(f"{path} ({size:,} bytes) is cut short, or is not an ONNX model; download or export it again")
    opset, newest = opsets(model.opset_import).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset < OLDEST_OPSET:
        raise Error(f"{path} has opset {opset}; bring it to {OLDEST_OPSET} or later with onnx.version_converter")
    if opset > newest:
        raise Error(f"{path} has opset {opset}, but onnx {onnx.__version__} ends at {newest}; upgrade onnx")
    weights = {each.tensor.name: _weight(each, path) for each in initializers}
    if not _is_text(model.graph) or not all(map(_is_text, model.functions)):
        raise Error(f"{path} is damaged: it has a name that is not UTF-8; download or export it again")
    return model, weights


def _weight(initializer: Initializer, path: str) -> NDArray[Any]:
    """View a weight's bytes as its elements. What is packed, external or damaged is left to `onnx`."""
    tensor, raw = initializer
    if raw is not None and tensor.data_type in NAMES and tensor.data_location == tensor.DEFAULT:
        dtype = np.dtype(dtypes.numpy(NAMES[tensor.data_type]))
        if min(tensor.dims, default=1) > 0 and len(raw) == math.prod(tensor.dims) * dtype.itemsize:
            raw.flags.writeable = False
            return raw.view(dtype).reshape(tensor.dims)
    if raw is not None:
        tensor.raw_data = raw.tobytes()
    return to_array(tensor, path)


def _is_text(message: Any) -> bool:
    """Whether every string in a message is valid UTF-8. Protobuf gives bytes for one that it cannot decode."""
    for field, value in message.ListFields():
        items = value if field.is_repeated else [value]
        if field.type == field.TYPE_STRING and not all(isinstance(item, str) for item in items):
            return False
        if field.type == field.TYPE_MESSAGE and not all(map(_is_text, items)):
            return False
    return True


def opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each): each.version for each in imports}


def domain_of(message: onnx.OperatorSetIdProto | onnx.NodeProto | onnx.FunctionProto) -> str:
    return "" if message.domain == "ai.onnx" else message.domain


def to_array(tensor: onnx.TensorProto, path: str) -> NDArray[Any]:
    """Return the elements of a tensor of the model at `path`, whether they are inline or in an external file."""
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    try:
        return _external_array(tensor, path) if is_external else onnx.numpy_helper.to_array(tensor)
    except (OSError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        if not is_external:
            raise Error(f"the tensor {tensor.name!r} is damaged ({error}); export the model again") from None
        raise Error(
            f"cannot read the weights {tensor.name!r} from {_location(tensor)!r} ({error}); put a whole copy of that "
            f"file in the model's folder, {os.path.dirname(os.path.abspath(path))}"
        ) from None


def _external_array(tensor: onnx.TensorProto, path: str) -> NDArray[Any]:
    """Read external weights. Symbolic links must end in the folder of the model, or of the file that it links to.

    A Hugging Face cache links both into one folder. `onnx` refuses any link, so it is given the file behind them.
    """
    file = Path(os.path.realpath(Path(path).parent / _location(tensor)))
    folders = os.path.realpath(Path(path).parent), os.path.dirname(os.path.realpath(path))
    if not any(map(file.is_relative_to, folders)):
        raise ValueError(f"that is {file}, which does not lie beside the model")
    resolved = onnx.TensorProto()
    resolved.CopyFrom(tensor)
    for entry in resolved.external_data:
        if entry.key == "location":
            entry.value = file.name
    return onnx.numpy_helper.to_array(resolved, str(file.parent))


def _location(tensor: onnx.TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
