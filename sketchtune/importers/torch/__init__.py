"""PyTorch's modules as models, and the backend of `torch.compile`. PyTorch is loaded only when one of them is used."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from sketchtune.errors import Error, needs_memory
from sketchtune.forks import no_fork
from sketchtune.models.model import Model


def from_torch(
    module: Any, args: Sequence[Any] | Mapping[str, Any], *, dynamic_shapes: Any = None, winograd: bool = True
) -> Model:
    """Trace a module on example inputs, given in order or by name. The model has a copy of the weights as they are now.

    `dynamic_shapes` is as for `torch.export.export`, and each of its sizes becomes a range. A size may be a `range`.
    """
    if not find_spec("torch"):
        raise Error("tracing a module needs PyTorch; install it with pip install torch")
    with needs_memory("read the module"), no_fork():  # Tracing imports parts of PyTorch as it goes.
        from sketchtune.importers.torch.exported import convert

        return Model(convert(module, args, dynamic_shapes), winograd)
