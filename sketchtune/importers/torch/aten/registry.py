"""The table of translations."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Translation = TypeVar("Translation", bound=Callable[..., Any])

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def overloads(names: str) -> list[Any]:
    """Return the ATen operators that some names stand for. A name without an overload means the default one."""
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts]


def translates(names: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(overloads(names), function))
        return function

    return register


def axis(dim: int, rank: int) -> int:
    """Return a dimension's number from the start. PyTorch lets 0 and -1 name the one element of a scalar."""
    return dim % max(rank, 1)
