"""The table of operators, and what an operator's signature says that it accepts."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from sketchtune.errors import Error
from sketchtune.forks import cached_property
from sketchtune.language import te
from sketchtune.language.func import PrimFunc

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Implementation:
    function: Callable[..., Any]
    custom: bool = False  # a user's function takes every input as a tensor, and keeps its loops and layouts
    quantised: bool = False  # it takes scales and zero points, which are data and seldom literals

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def static_inputs(self) -> dict[int, str]:
        """Return the names, by position, of the parameters that take a constant input's numbers and not a tensor."""
        listed = () if self.custom else enumerate(self.parameters.values())
        return {position: p.name for position, p in listed if p.kind is p.POSITIONAL_OR_KEYWORD}

    def problems_with(self, settings: Mapping[str, Any]) -> list[str]:
        """Return a message for each of these settings that the function does not accept."""
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        unknown = "your implementation takes no attribute {}" if self.custom else "the attribute {} is not supported"
        found = []
        for name, value in settings.items():
            parameter = self.parameters.get(name)
            if parameter is None or parameter.kind is parameter.POSITIONAL_ONLY:
                found += [] if takes_any else [unknown.format(repr(name))]
            elif get_origin(parameter.annotation) is Literal and value not in (known := get_args(parameter.annotation)):
                found.append(f"{name}={value!r} is not supported, only {' or '.join(map(repr, known))}")
        return found


OPERATORS: dict[str, Implementation] = {}


def operator(name: str, quantised: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS[name] = Implementation(function, quantised=quantised)
        return function

    return register


def custom_implementation(name: str, given: object) -> Implementation:
    if isinstance(given, PrimFunc):
        return Implementation(lambda *inputs: te.extern_primfunc([x for x in inputs if x is not None], given), True)
    if not callable(given):
        raise Error(f"operators[{name!r}] must be a function of te tensors, or a PrimFunc, not {given!r}")
    return Implementation(given, custom=True)
