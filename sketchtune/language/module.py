"""`IRModule`: functions by name. It is a container and no more, since functions do not call each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from textwrap import indent
from typing import Any

from sketchtune.errors import Error
from sketchtune.language.func import PrimFunc


class IRModule(dict[str, PrimFunc]):
    """A dict of functions, which are also its attributes."""

    def __getattribute__(self, name: str) -> Any:
        """A function may be called `copy` or `update`, so functions come before methods."""
        return self[name] if name in self else super().__getattribute__(name)

    @staticmethod
    def from_expr(func: PrimFunc) -> IRModule:
        return IRModule(main=func)

    @property
    def functions(self) -> IRModule:
        return self

    def functions_items(self) -> list[tuple[str, PrimFunc]]:
        return list(self.items())

    def get_global_vars(self) -> list[str]:
        return list(self)

    def get_global_var(self, name: str) -> str:
        """A function's name stands for its global variable."""
        return name

    def update_func(self, name: str, func: PrimFunc) -> None:
        self[name] = func

    def script(self, **_style: Any) -> str:
        functions = (indent(replace(func, name=name).script(), "    ") for name, func in self.items())
        return "@T.ir_module\nclass Module:\n" + ("\n".join(functions) or "    pass\n")

    def show(self, *_args: Any, **_style: Any) -> None:
        print(self.script())

    def __repr__(self) -> str:
        return self.script()


def function_of(program: object) -> PrimFunc:
    """The function that a module, or a dict, stands for: its only one, or "main". A function stands for itself."""
    if isinstance(program, Mapping):
        if len(program) != 1 and "main" not in program:
            names = ", ".join(map(str, program)) or "none"
            raise Error(f'this module has no function "main"; pass one of its functions, which are {names}')
        program = program["main" if "main" in program else next(iter(program))]
    if not isinstance(program := getattr(program, "main", program), PrimFunc):
        raise Error(f"expected a PrimFunc, not {type(program).__name__}; {_how_to_get_one(program)}")
    return program


def _how_to_get_one(given: object) -> str:
    if hasattr(given, "workloads"):
        return "a model has .tune() and .compile() of its own"
    if isinstance(getattr(given, "func", None), PrimFunc):
        return "pass its .func"
    if isinstance(given, str):
        return "make one with workloads.get from a built-in's name, or with parse from a script"
    return "make one with te.create_prim_func, @T.prim_func or parse"
