"""TVMScript's namespace: its decorators, and the names for a program's body. Any other name is an unknown intrinsic."""

import builtins
import sys
from collections.abc import Callable
from typing import Any

from sketchtune.errors import Error
from sketchtune.language.func import PrimFunc
from sketchtune.language.module import IRModule
from sketchtune.language.script import forms, names
from sketchtune.language.script.names import *  # noqa: F403
from sketchtune.language.script.parser import parse_function, parse_macro

__all__ = ["inline", "ir_module", "macro", "prim_func"]
__all__ += names.__all__


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return forms.Intrinsic(name)


def prim_func(function: Callable[..., Any] | None = None, **_dialect: Any) -> Any:
    """Read the decorated function as a program. It is not called; the helpers that it names are."""

    def decorate(function: Callable[..., Any], depth: int = 1) -> PrimFunc:
        return PrimFunc(**vars(parse_function(function, sys._getframe(depth))))

    return decorate if function is None else decorate(function, 2)


def macro(function: Callable[..., Any] | None = None, *, hygienic: builtins.bool = True) -> Any:
    """Make a function whose statements are read in the place of each call of it."""
    if not hygienic:
        raise Error("T.macro(hygienic=False) is not supported; pass the names that the macro uses as arguments")
    return macro if function is None else parse_macro(function, sys._getframe(1))


inline = macro


def ir_module(cls: type | None = None, **_dialect: Any) -> Any:
    """The functions of a class, as an `IRModule`."""
    return ir_module if cls is None else IRModule({k: v for k, v in vars(cls).items() if isinstance(v, PrimFunc)})
