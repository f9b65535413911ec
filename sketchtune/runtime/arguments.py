"""How the arguments of a call are matched to parameters and checked, for kernels and the evaluator alike."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.analysis.roles import Param
from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.expr import Buffer
from sketchtune.runtime import dlpack

_INTEGERS = (int, np.integer, np.bool_)
_REALS = (float, np.floating, *_INTEGERS)


def bind(params: Sequence[Param], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """Match a call's arguments to the parameters, with None for an output that the callee is to allocate.

    A call passes all parameters in order, or all but the outputs. Any of them may be passed by name instead.
    """
    names = [param.name for param in params]
    for name in named:
        if name not in names:
            raise Error(f"there is no parameter named {name}; the parameters are {', '.join(names)}")
    unnamed = [param for param in params if param.name not in named]
    needed = [param for param in unnamed if param.role != "output"]
    if len(positional) not in (len(unnamed), len(needed)):
        inputs = [param.name for param in params if param.role != "output"]
        short = f", or {len(inputs)} without the outputs ({', '.join(inputs)})" if inputs != names else ""
        given = f"{len(positional) + len(named)}" + (f" ({', '.join(named)} by name)" if named else "")
        updated = ", ".join(param.name for param in needed[len(positional) :] if param.role == "inplace")
        why = f"; {updated} must be passed, since the program uses what is there before" * bool(updated)
        raise Error(f"expected {len(names)} arguments ({', '.join(names)}){short}, but got {given}{why}")
    receivers = unnamed if len(positional) == len(unnamed) else needed
    values = {**named, **{param.name: value for param, value in zip(receivers, positional)}}
    for param in params:
        if param.role != "output" and values.get(param.name) is None:
            raise Error(f"argument {param.name} is None; only an output can be left out")
    return [values.get(name) for name in names]


def returned(params: Sequence[Param], values: Sequence[Any]) -> Any:
    """What a call returns, given the array of each parameter: its one output, a tuple of several, or None."""
    outputs = tuple(value for param, value in zip(params, values) if param.role == "output")
    return outputs[0] if len(outputs) == 1 else outputs or None


def as_array(buffer: Buffer, given: Any, is_written: bool) -> NDArray[Any]:
    """Check an argument, and return it as a plain NumPy array on the same memory, with any strides."""
    if buffer.scalar and not isinstance(given, np.ndarray) and not hasattr(given, "__dlpack__"):
        return _number(buffer, given)
    array = any_array(buffer, given, is_written)
    check_form(buffer, array)
    if is_written and not array.flags.writeable:
        raise Error(f"argument {buffer.name} is read-only, but the program writes to it; pass a copy")
    return array


def any_array(buffer: Buffer, given: Any, is_written: bool) -> NDArray[Any]:
    """Return an array or a tensor as a plain NumPy array, whatever its shape and dtype."""
    if hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray):
        return _shared(buffer, exporter(buffer.name, given, is_written))
    if isinstance(given, np.ndarray) or (hasattr(given, "__array__") and not is_written):  # which may be a copy
        return plain_array(f"argument {buffer.name}", given)
    fix = f"; make one with numpy.asarray(..., {buffer.dtype!r})" * isinstance(given, (list, tuple, *_REALS))
    raise Error(f"argument {buffer.name} must be a NumPy array or a DLPack tensor, not {type(given).__name__}{fix}")


def plain_array(what: str, given: Any, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """Convert as `np.asarray` does, but raise an `Error` where that would drop a mask or a lazy negation."""
    _refuse_lazy_signs(what, given)
    array = np.asanyarray(given, dtype)
    if hasattr(array, "mask") and np.ma.is_masked(array):
        raise Error(f"{what} has masked elements, and a program would ignore the mask; pass its .filled(value)")
    return np.asarray(array)


def exporter(name: str, tensor: Any, is_written: bool) -> Any:
    """Wrap a tensor for `from_dlpack`, so that an export that the program would misread raises an `Error`."""
    _refuse_lazy_signs(f"argument {name}", tensor)
    if getattr(tensor, "requires_grad", False):
        raise Error(
            f"argument {name} requires a gradient, which this call would not compute; pass its .detach(), or for "
            'gradients use kernel.as_torch_op or torch.compile(module, backend="sketchtune")'
        )
    return dlpack.Checked(name, tensor, is_written)


def _refuse_lazy_signs(what: str, tensor: Any) -> None:
    """Refuse a PyTorch tensor whose negative or conjugate bit is set, since its memory and DLPack do not show that."""
    for bit, short in (("negative", "neg"), ("conjugate", "conj")):
        if (is_set := getattr(tensor, f"is_{short}", None)) and is_set():
            raise Error(f"{what} has its {bit} bit set, so its memory holds other values; pass its .resolve_{short}()")


def check_form(buffer: Buffer, array: Any) -> None:
    """Refuse an array, on the host or on a device, that has another dtype or shape than its parameter."""
    check_dtype(f"argument {buffer.name}", array, buffer.dtype)
    if array.shape != buffer.shape:
        raise Error(f"argument {buffer.name} has shape {array.shape}, but the program is for {buffer.shape}")


def check_dtype(what: str, array: Any, dtype: str) -> None:
    if array.dtype != dtypes.numpy(dtype):
        raise Error(f"{what} has dtype {array.dtype}, not {dtype}; convert it with .astype, or a tensor with .to")


def _shared(buffer: Buffer, tensor: Any) -> NDArray[Any]:
    try:
        return dlpack.share(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(
            f"argument {buffer.name} cannot be shared through DLPack ({error}); "
            f"pass a tensor of {buffer.dtype} in the host's memory"
        ) from None


def _number(buffer: Buffer, given: Any) -> NDArray[Any]:
    name, dtype = buffer.name, buffer.dtype
    if isinstance(given, np.generic) and given.dtype.name == "bfloat16":  # which is no `np.floating`
        given = given.astype(np.float32)
    if not isinstance(given, _REALS if dtypes.is_float(dtype) else _INTEGERS):
        raise Error(f"argument {name} must be a number that {dtype} holds, not a {type(given).__name__}")
    if dtype != "bool" or given in (0, 1):
        with suppress(OverflowError):
            return np.array(given.item() if isinstance(given, np.generic) else given, dtypes.numpy(dtype))
    raise Error(f"argument {name} is out of range for {dtype}")
