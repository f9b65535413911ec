"""The reference result of a program for a caller's arguments: all of it, or a sample of its elements."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from sketchtune.ir.sizes import has_ranges, shape_at
from sketchtune.language.func import PrimFunc, at_sizes
from sketchtune.runtime import arguments
from sketchtune.runtime.signature import Signature
from sketchtune.verify.demand import DemandMachine
from sketchtune.verify.scalars import with_private_scalars


@needs_memory("evaluate the program")
def evaluate(func: PrimFunc, /, *inputs: Any, **named: Any) -> Any:
    """Run a program as its kernel would be called, in its own dtypes, and return its outputs."""
    _written(func)
    given, numbers = (signature := Signature(func)).matched(inputs, named)
    func = at_sizes(func, signature.sizes(given, numbers)) if has_ranges(func) else func
    written = _written(func)
    arrays = _arrays(func, given, written)
    whole = {buffer: _padded(buffer, array) if buffer.sizes else array for buffer, array in arrays.items()}
    machine = run_in_place(func, whole)
    for buffer in written:
        real = tuple(slice(size.const) for size in buffer.sizes or ())
        if buffer not in arrays:
            contents = machine.contents(buffer).value
            given[func.buffers.index(buffer)] = contents[real].copy() if real else contents
        elif real:
            arrays[buffer][...] = whole[buffer][real]
    return arguments.returned(func.params, given)


def _padded(buffer: Buffer, array: NDArray[Any]) -> NDArray[Any]:
    return np.pad(array, [(0, bound - extent) for bound, extent in zip(buffer.shape, array.shape)])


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
    pairs = [(buffer, value) for buffer, value in zip(func.buffers, given) if value is not None]
    return {b: arguments.as_array(replace(b, shape=shape_at(b, {})), value, b in written) for b, value in pairs}
