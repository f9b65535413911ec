"""Finding out whether another library holds a weight's memory, and so can write it without PyTorch's knowing.

An export is a counted reference to the storage or to a tensor on it, like any other. So there is none if every
reference is explained: by a tensor that Python holds, as in a `state_dict`, by a view of one, or by a gradient's node.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from sketchtune.forks import cached_property

_KINDS = torch.Tensor, torch.nn.Parameter
_Aliases: TypeAlias = list[weakref.ref[torch.Tensor]]
# What the last search found for a storage, and how many tensors it had then. A search takes tens of milliseconds.
_searched: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, _Aliases]] = weakref.WeakKeyDictionary()


class Census:
    """The references to weights at one time."""

    def __init__(self, of_the_call: int) -> None:
        """`of_the_call` is the number of references to each weight that the running call holds."""
        self._of_the_call = of_the_call

    def may_be_exported(self, weight: torch.Tensor) -> bool:
        storage = weight.untyped_storage()
        count = torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` itself is one
        tensors = _with_bases([weight])
        if len(tensors) < count:
            tensors = _with_bases([weight, *self._aliases(weight, count)])
        return len(tensors) != count or any(
            _unexplained(x, tensors) > (self._of_the_call if x is weight else 0) for x in tensors
        )

    def _aliases(self, weight: torch.Tensor, count: int) -> list[torch.Tensor]:
        storage = weight.untyped_storage()
        then, found = _searched.get(storage, (0, []))
        if then != count or any(alias() is None for alias in found):
            # A NumPy array holds a tensor of its own, which is in no dict. Its storage is never resizable again.
            known = self._all if storage.resizable() else self._in_dicts
            found = [weakref.ref(x) for x in known[storage._cdata] if x is not weight]
            _searched[storage] = count, found
        return [x for alias in found if (x := alias()) is not None and torch._C._is_alias_of(x, weight)]

    @cached_property
    def _all(self) -> dict[int, list[torch.Tensor]]:
        return _by_storage(gc.get_referrers(*_KINDS))  # An instance refers to its class.

    @cached_property
    def _in_dicts(self) -> dict[int, list[torch.Tensor]]:
        return _by_storage(gc.get_referents(*(each for each in gc.get_objects() if issubclass(type(each), dict))))


def _by_storage(objects: Iterable[Any]) -> dict[int, list[torch.Tensor]]:
    found = defaultdict(list)
    for x in objects:
        if type(x) in _KINDS and torch._C._has_storage(x):
            found[torch._C._storage_address(x)].append(x)
    return found


def _with_bases(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return some tensors, and those that they are views of and still share a storage with, each once."""
    found = (x for each in tensors for x in (each, each._base) if x is not None and torch._C._is_alias_of(x, each))
    return list({id(x): x for x in found}.values())


def _unexplained(tensor: torch.Tensor, aliases: Iterable[torch.Tensor]) -> int:
    """Return the number of references to a tensor beyond those of Python, of its views and of its gradient's node."""
    count: int = tensor._use_count() - 1 - sum(alias._base is tensor for alias in aliases)
    if count and tensor.requires_grad and tensor.is_leaf and not tensor.is_inference():
        before = tensor._use_count()
        with torch.inference_mode(False):
            _node = torch.autograd.graph.get_gradient_edge(tensor)  # is made now, unless an old loss keeps it alive
        count -= tensor._use_count() == before
    return count
