"""An auto-scheduler for tensor programs: write what to compute, and get a fast kernel that has been checked."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform != "linux":
    raise ImportError(f"sketchtune runs only on Linux, not on {sys.platform}; use a Linux container or WSL")

import sketchtune.cache  # noqa: F401 - which notes when the package was imported
from sketchtune.forks import no_fork

if TYPE_CHECKING:
    from sketchtune import testing as testing
    from sketchtune import workloads as workloads
    from sketchtune.api import TuneResult as TuneResult
    from sketchtune.api import build as build
    from sketchtune.api import compile as compile
    from sketchtune.api import measure as measure
    from sketchtune.api import tune as tune
    from sketchtune.api import tune_many as tune_many
    from sketchtune.database import Database as Database
    from sketchtune.errors import Error as Error
    from sketchtune.errors import ParseError as ParseError
    from sketchtune.errors import ScheduleError as ScheduleError
    from sketchtune.importers.onnx import from_onnx as from_onnx
    from sketchtune.importers.torch import from_torch as from_torch
    from sketchtune.language import T as T
    from sketchtune.language import te as te
    from sketchtune.language.func import PrimFunc as PrimFunc
    from sketchtune.language.func import parse as parse
    from sketchtune.language.module import IRModule as IRModule
    from sketchtune.runtime.kernel import Kernel as Kernel
    from sketchtune.runtime.model.compiled import load as load
    from sketchtune.runtime.native import set_num_threads as set_num_threads
    from sketchtune.schedule.intrinsics import TensorIntrin as TensorIntrin
    from sketchtune.schedule.schedule import Schedule as Schedule
    from sketchtune.schedule.trace import Trace as Trace
    from sketchtune.space import design_space as design_space
    from sketchtune.space import register_rule as register_rule
    from sketchtune.target import Target as Target
    from sketchtune.verify.evaluate import evaluate as evaluate

# Each name loads on first use, so that a process that only calls kernels never imports the tuner.
_MODULES = {"T": "language.T", "te": "language.te", "testing": "testing", "workloads": "workloads"}
_NAMES = {
    "api": ("TuneResult", "build", "compile", "measure", "tune", "tune_many"),
    "database": ("Database",),
    "errors": ("Error", "ParseError", "ScheduleError"),
    "importers.onnx": ("from_onnx",),
    "importers.torch": ("from_torch",),
    "language.func": ("PrimFunc", "parse"),
    "language.module": ("IRModule",),
    "runtime.kernel": ("Kernel",),
    "runtime.model.compiled": ("load",),
    "runtime.native": ("set_num_threads",),
    "schedule.intrinsics": ("TensorIntrin",),
    "schedule.schedule": ("Schedule",),
    "schedule.trace": ("Trace",),
    "space": ("design_space", "register_rule"),
    "target": ("Target",),
    "verify.evaluate": ("evaluate",),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted([*_MODULES, *_HOMES])


@no_fork()
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'sketchtune' has no attribute {name!r}")
    module = import_module(f"sketchtune.{_MODULES.get(name) or _HOMES[name]}")
    return globals().setdefault(name, module if name in _MODULES else getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
