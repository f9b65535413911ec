"""The reference result of a program for a caller's arguments: all of it, or a sample of its elements."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.analysis.runnable import require_runnable
from sketchtune.errors import Error, needs_memory
from sketchtune.ir.evaluator import run_in_place
from sketchtune.ir.evaluator.machine import Machine
from sketchtune.ir.evaluator.magnitudes import Number
from sketchtune.ir.expr import Buffer
from sketchtune.ir.flatten import flatten
from sketchtune.language.func import PrimFunc
from sketchtune.runtime import arguments
from sketchtune.verify.demand import DemandMachine
from sketchtune.verify.scalars import with_private_scalars


@needs_memory("evaluate the program")
def evaluate(func: PrimFunc, /, *inputs: Any, **named: Any) -> Any:
    """Run a program as its kernel would be called, in its own dtypes, and return its outputs."""
    written = _written(func)
    given = arguments.bind(func.params, inputs, named)
    arrays = _arrays(func, given, written)
    machine = run_in_place(func, arrays)
    for buffer in written:
        if buffer not in arrays:
            given[func.buffers.index(buffer)] = machine.contents(buffer).value
    return arguments.returned(func.params, given)


def evaluate_elements(
    func: PrimFunc, arrays: Sequence[Any], samples: Mapping[str, NDArray[np.integer[Any]]] | None = None, **options: Any
) -> dict[str, Number]:
    """Return the final contents of each written parameter, by name. No array is changed.

    `arrays` are the positional arguments of a call, and `options` those of a `Machine`: with `wide`, floats are
    computed in float64, though stated casts still round. With `samples`, flat row-major positions by parameter
    name, just those elements are returned, and little more than they need is computed.
    """
    written = _written(func)
    initial = _arrays(func, arguments.bind(func.params, arrays, {}))
    body = with_private_scalars(flatten(func.root.body), func.buffers)
    with np.errstate(all="ignore"):
        if samples is None:
            machine = Machine(initial, **options)
            machine.run_program(body, keep=func.buffers)
            return {buffer.name: machine.contents(buffer) for buffer in written}
        lazy = DemandMachine(initial, body, func.buffers, **options)
        return {b.name: lazy.gather(b, np.asarray(samples[b.name], np.int64)) for b in written if b.name in samples}


def _written(func: PrimFunc) -> list[Buffer]:
    """Return the parameters that a program writes, or raise an `Error` if it cannot be run."""
    if not isinstance(func, PrimFunc):
        raise Error(f"expected a PrimFunc, not a {type(func).__name__}; for a schedule, pass its .func")
    require_runnable(func)
    return [buffer for buffer, param in zip(func.buffers, func.params) if param.role != "input"]


def _arrays(func: PrimFunc, given: Sequence[Any], written: Sequence[Buffer] = ()) -> dict[Buffer, NDArray[Any]]:
    return {b: arguments.as_array(b, value, b in written) for b, value in zip(func.buffers, given) if value is not None}
