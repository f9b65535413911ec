"""Indices that are data. A kernel keeps a stray one inside its table, so whatever can be seen earlier is refused."""

from collections.abc import Sequence

from sketchtune.errors import Error
from sketchtune.models.onnx.calls import Call
from sketchtune.models.onnx.values import Values
from sketchtune.models.onnx.walk import BUILT_IN

_GATHERS = [BUILT_IN[name] for name in ("Gather", "GatherElements")]
_KEEPING_ALL = [BUILT_IN[name] for name in ("Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")]


def index_limits(calls: Sequence[Call], inputs: Sequence[str], values: Values) -> dict[str, int]:
    """For each input of the model that holds indices, the length of the shortest axis that they choose along."""
    origins, limits = {name: name for name in inputs}, dict[str, int]()
    for call in calls:
        widens = call.implementation is BUILT_IN["Cast"] and values.types[call.outputs[0]].dtype == "int64"
        if (widens or call.implementation in _KEEPING_ALL) and call.inputs[0] in origins:
            origins[call.outputs[0]] = origins[call.inputs[0]]
        elif call.implementation in _GATHERS:
            table, indices = call.inputs
            size = values.types[table].shape[call.settings.get("axis", 0)]
            if (origin := origins.get(indices)) and values.types[origin].dtype.startswith(("int", "uint")):
                limits[origin] = min(size, limits.get(origin, size))
            elif (known := values.constants.get(indices)) is not None and ((known < -size) | (known >= size)).any():
                raise Error(
                    f"{call.operator} {call.name!r} has indices from {known.min()} to {known.max()} for an axis of "
                    f"{size}; the inputs may be larger than the model allows"
                )
    return limits
