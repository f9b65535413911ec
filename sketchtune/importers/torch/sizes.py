"""PyTorch's symbolic sizes as ours."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sketchtune.errors import Error


@dataclass(frozen=True)
class Sizes:
    values: Mapping[Any, Any]

    def of(self, size: int | torch.SymInt) -> Any:
        if isinstance(size, int):
            return size
        if not size.node.expr.free_symbols <= self.values.keys():
            raise Error("a size depends on the data")
        return int(size.node.expr.xreplace(self.values))


class Ranges:
    def __init__(self, placeholders: Any) -> None:
        self._at = {
            v.node.expr: at
            for at, n in enumerate(placeholders)
            if isinstance(v := n.meta.get("val"), torch.SymInt) and v.node.expr.is_Symbol
        }
        self.key: Any = ()
        self.sizes = Sizes({})

    def widen_for(self, args: Any) -> bool:
        key = tuple(args[at] for at in self._at.values())
        changed, self.key = key != self.key, key
        self.sizes = Sizes(dict(zip(self._at, key)))
        return changed
