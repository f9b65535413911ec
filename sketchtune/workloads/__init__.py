"""The built-in programs: `get("C2D")`, `get("GMM", m=1024, n=1024, k=1024)`, `einsum("ik,kj->ij", a, b)`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir.sizes import ranged_size
from sketchtune.language.func import PrimFunc
from sketchtune.language.value import Value
from sketchtune.workloads import convolutions, layers, matrices, windows, winograd
from sketchtune.workloads.contraction import einsum
from sketchtune.workloads.precision import SINGLE, precision
from sketchtune.workloads.winograd import winograd_weights

__all__ = ["einsum", "get", "names", "sizes", "winograd_weights"]

_BUILDERS: dict[str, Callable[..., PrimFunc]] = {
    "GMM": matrices.gmm,
    "C1D": convolutions.c1d,
    "C2D": convolutions.c2d,
    "C3D": convolutions.c3d,
    "CAP": convolutions.cap,
    "DEP": convolutions.dep,
    "DIL": convolutions.dil,
    "GRP": convolutions.grp,
    "T2D": convolutions.t2d,
    "NRM": matrices.nrm,
    "SFM": matrices.sfm,
    "CBR": convolutions.cbr,
    "TBG": matrices.tbg,
    "C2D_WIN_NHWC": winograd.nhwc,
    "C2D_WIN_NCHW": winograd.nchw,
    "C2D_NCHW": convolutions.c2d_nchw,
    "DENSE": layers.dense,
    "LNORM": layers.lnorm,
    "ATT": layers.att,
    "GEMV": matrices.gemv,
    "POOL": windows.pool,
    "STENCIL": windows.stencil,
}


_FIXED = ("kernel", "stride", "padding", "dilation", "groups", "factor", "tile")  # indices are multiplied by these


def names() -> list[str]:
    """The names that `get` knows."""
    return list(_BUILDERS)


def sizes(name: str) -> dict[str, int]:
    """The sizes that a workload takes, with their defaults."""
    if not isinstance(name, str) or name.upper() not in _BUILDERS:
        raise Error(f"unknown workload {name!r}; the built-in ones are {', '.join(_BUILDERS)}")
    if isinstance(builder := _BUILDERS[name.upper()], partial):
        return dict(builder.keywords)
    params = inspect.signature(builder).parameters
    return {size: param.default for size, param in params.items() if size != "types"}


def get(name: str, /, *, dtype: Any = None, accumulate: Any = None, **given: int | range) -> PrimFunc:
    """A built-in program by its name, in any letter case. Sizes that are left out keep their defaults.

    A size may be a `range`, unless it shapes a window or groups the channels.

    Products and convolutions take their factors in `dtype`, and have their sums and all that follows in `accumulate`.
    """
    chosen: dict[str, Any] = sizes(name)
    if (types := precision(dtype, accumulate)) != SINGLE:
        typed = [each for each, builder in _BUILDERS.items() if "types" in inspect.signature(builder).parameters]
        if name.upper() not in typed:
            raise Error(f"{name.upper()} is float32 only; dtype and accumulate are for {', '.join(typed)}")
        chosen["types"] = types
    for size, value in given.items():
        if size.lower() not in sizes(name):
            known = ", ".join(f"{each}={default}" for each, default in sizes(name).items())
            raise Error(f"{name.upper()} has no size {size!r}; its sizes are {known}")
        least = 0 if size.lower() == "padding" else 1
        lowest = value[0] if isinstance(value, range) and value else value
        if isinstance(lowest, bool) or not isinstance(lowest, Integral) or lowest < least:
            raise Error(
                f"size {size} of {name.upper()} must be a whole number, {least} or more, or a range, not {value!r}"
            )
        if isinstance(value, range) and size.lower() in _FIXED:
            raise Error(f"size {size} of {name.upper()} cannot be a range; tune each value of it apart")
        chosen[size.lower()] = Value(ranged_size(size.lower(), value).index) if isinstance(value, range) else int(value)
    return replace(_BUILDERS[name.upper()](**chosen), name=name.upper())
