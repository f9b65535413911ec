"""The part of a call that all devices share: matching the arguments to the parameters that are not bound."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from sketchtune.builder import Compiled
from sketchtune.builder.check_indices import require_in_range
from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.ir.sizes import usual_sizes
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.arguments import bind
from sketchtune.runtime.bound import Bound
from sketchtune.runtime.parameter import Parameter
from sketchtune.runtime.signature import Signature
from sketchtune.schedule.every_size import require_runnable_at

KEPT_CALLERS = 1024  # some 5 KB each; making one takes as long as a small kernel does


class Caller(ABC):
    """Calls a program at one value of each size: if it has ranges, the usual ones, unless it comes from `at`."""

    def __init__(self, func: PrimFunc, compiled: Compiled, bound: Bound) -> None:
        self.func, self.compiled, self.bound = func, compiled, bound
        self.params = tuple(param for at, param in enumerate(func.params) if at not in bound.memory)
        self._set_sizes(usual_sizes(func))

    def at(self, sizes: tuple[int, ...]) -> Self:
        """Return a caller for other sizes, which shares this one's code and workspaces."""
        other = copy.copy(self)
        other._set_sizes(sizes)
        return other

    def _set_sizes(self, sizes: tuple[int, ...]) -> None:
        positions = [at for at in range(len(self.func.params)) if at not in self.bound.memory]
        self.sizes, self.parameters = sizes, [Parameter(self.func, at, sizes) for at in positions]

    @abstractmethod
    def call(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        """Run the code once, and return its outputs."""

    @abstractmethod
    def time(self, args: tuple[object, ...], repeats: int) -> float:
        """Return the seconds that `repeats` runs take together."""

    def emulate(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        raise Error("only a CUDA kernel is emulated; call this one directly")

    def require_in_range(self, status: int) -> None:
        require_in_range(status, self.compiled.checks, (param.name for param in self.func.params))

    def matched(self, args: tuple[object, ...], keywords: dict[str, object]) -> tuple[Any, ...]:
        pairs = zip(self.parameters, bind(self.params, args, keywords))
        return tuple([parameter.allocate() if arg is None else arg for parameter, arg in pairs])

    @contextmanager
    def staged(self, given: Sequence[object]) -> Iterator[tuple[Array, ...]]:
        """Yield the arguments as plain arrays in their declared layouts. What is written to a copy is copied back."""
        views = [parameter.view(arg) for parameter, arg in zip(self.parameters, given)]
        usable = tuple([parameter.usable(view) for parameter, view in zip(self.parameters, views)])
        yield usable
        for parameter, view, array in zip(self.parameters, views, usable):
            if parameter.is_written and not np.may_share_memory(view, array):
                view[...] = array


class RangedCaller:
    """Hands each call of a program with ranges to a `Caller` for its sizes."""

    def __init__(self, usual: Caller) -> None:
        self._usual, self._signature = usual, Signature(usual.func, usual.bound.memory)
        self.params = self._signature.params
        self._takes_numbers = len(self.params) > len(usual.params) or any(p.is_scalar for p in usual.parameters)
        self._callers: dict[tuple[object, ...], Caller] = {}  # by the shapes and the numbers of recent calls

    def call(self, args: tuple[Any, ...], keywords: dict[str, object]) -> Any:
        shapes = tuple([getattr(arg, "shape", None) for arg in args])
        try:
            known = None if keywords else self._callers.get(shapes)
        except TypeError:  # Some libraries' shapes are lists.
            known = None
        if known:
            return known.call(args, keywords)
        caller, arrays = self.resolved(args, keywords)
        return caller.call(arrays, {})

    def resolved(self, args: tuple[Any, ...], keywords: dict[str, object]) -> tuple[Caller, tuple[object, ...]]:
        """Return the caller for a call's sizes, and the arguments for it."""
        arrays, numbers = self._signature.matched(args, keywords)
        is_plain = not (keywords or self._takes_numbers) and all(hasattr(arg, "shape") for arg in args)
        sizes = self._signature.sizes(arrays, numbers)
        key = tuple([tuple(arg.shape) for arg in args]) if is_plain else ("sizes", *sizes)
        if (caller := self._callers.get(key)) is None:
            require_runnable_at(self._usual.func.original, sizes)
            if len(self._callers) >= KEPT_CALLERS:
                self._callers.clear()
            caller = self._callers[key] = self._usual.at(sizes)
        is_short = all(array is None for array, param in zip(arrays, self.params) if param.role == "output")
        return caller, tuple(array for array in arrays if not (is_short and array is None))
