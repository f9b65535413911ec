"""Calling a kernel on PyTorch's tensors: outputs are tensors, and it runs on PyTorch's threads or current stream."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from sketchtune.runtime.arguments import bind
from sketchtune.runtime.caller import KEPT_CALLERS, Caller
from sketchtune.runtime.host import HostCaller
from sketchtune.runtime.parameter import Parameter
from sketchtune.runtime.pytorch.threads import current_stream_of, share_threads

Arguments: TypeAlias = tuple[Any, ...]
Resolve: TypeAlias = Callable[[Arguments, dict[str, Any]], tuple[Caller, Arguments, dict[str, Any]]]


class _Form(NamedTuple):
    """What is known of calls whose tensors have the shapes and dtypes of one that has passed all the checks."""

    caller: HostCaller
    allocations: Sequence[tuple[int, Callable[[], torch.Tensor]]]  # of the outputs that are left out, by place
    addresses: Sequence[Callable[[Any], object]]  # what the native entry takes for each argument
    outputs: Sequence[int]


class TensorCalls:
    def __init__(self, resolve: Resolve) -> None:
        """`resolve` gives the caller for a call's sizes, and what to pass to it."""
        self._resolve = resolve
        self._forms: dict[tuple[object, ...] | None, _Form] = {}

    def call(self, args: Arguments, keywords: dict[str, Any]) -> Any:
        share_threads()
        key = None if keywords else _key(args)
        if form := self._forms.get(key):
            given = list(args)
            for place, allocate in form.allocations:
                given.insert(place, allocate())
            if form.caller.run_at(tuple([address(arg) for address, arg in zip(form.addresses, given)])):
                outputs = [given[place] for place in form.outputs]
                return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
        return self._checked_call(args, keywords, key)

    def _checked_call(self, args: Arguments, keywords: dict[str, Any], key: tuple[object, ...] | None) -> Any:
        """Go through DLPack, which refuses or converts all that `_key` lets by."""
        device = next(arg.device for arg in (*args, *keywords.values()) if isinstance(arg, torch.Tensor))
        caller, own, keywords = self._resolve(args, keywords)
        given = bind(caller.params, own, keywords)
        allocations = [(at, _allocator(p, device)) for at, p in enumerate(caller.parameters) if given[at] is None]
        for place, allocate in allocations:
            given[place] = allocate()
        if device.type == "cuda" and not isinstance(caller, HostCaller):
            with current_stream_of(device):
                return caller.call(tuple(given), {})
        result = caller.call(tuple(given), {})
        is_dense = not any(parameter.declares_strides for parameter in caller.parameters)
        if key and isinstance(caller, HostCaller) and is_dense and len(own) == len(args) and _fits(caller, given):
            if len(self._forms) >= KEPT_CALLERS:
                self._forms.clear()
            outputs = [place for place, parameter in enumerate(caller.parameters) if parameter.role == "output"]
            self._forms[key] = _Form(caller, allocations, list(map(_address_of, caller.parameters)), outputs)
        return result


def _key(args: Arguments) -> tuple[object, ...] | None:
    """The shapes and dtypes of arguments that are all numbers, or tensors whose memory is their values in order."""
    key: list[object] = []
    for arg in args:
        if type(arg) is torch.Tensor or type(arg) is torch.nn.Parameter:
            try:
                if (
                    arg.requires_grad
                    or arg.is_neg()
                    or not (arg.is_cpu and arg.is_contiguous() and arg.const_data_ptr())
                ):
                    return None
            except RuntimeError:  # It is sparse, or a wrapper without memory.
                return None
            key += arg.shape, arg.dtype
        elif isinstance(arg, int | float):
            key.append(None)
        else:
            return None
    return tuple(key)


def _fits(caller: Caller, given: Sequence[Any]) -> bool:
    """Whether each array is a tensor and each scalar a number, as `_address_of` takes them to be."""
    return all(isinstance(arg, torch.Tensor) != parameter.is_scalar for parameter, arg in zip(caller.parameters, given))


def _address_of(parameter: Parameter) -> Callable[[Any], object]:
    """Asking for leave to write would copy a tensor that is shared lazily, so an input is not asked."""
    if parameter.is_scalar:
        return parameter.view
    address: Callable[[Any], object] = torch.Tensor.data_ptr if parameter.is_written else torch.Tensor.const_data_ptr
    return address


def _allocator(parameter: Parameter, device: torch.device) -> Callable[[], torch.Tensor]:
    strides = [stride // parameter.dtype.itemsize for stride in parameter.strides]
    empty = partial(torch.empty_strided, parameter.shape, strides, dtype=dtype_of(parameter.dtype.name), device=device)
    return empty if parameter.is_all_written else lambda: empty().zero_()


def dtype_of(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
