"""Knowing whether a weight has changed since it was packed, without reading it.

A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write instead: PyTorch clears
that mark before any operator, alias or export may write there. With no copy alive, clearing it copies nothing.
"""

import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from sketchtune.importers.torch.tensors import why_unreadable

_is_marked = torch._C._is_cow_tensor
_stamps: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
_latest = object()  # the stamp that was given last: marks can be trusted for as long as nothing is marked again


def stamp(weight: torch.Tensor) -> object | None:
    """Return an object that stays the same until the weight may have been written, or None if that cannot be seen."""
    global _latest
    if why_unreadable(weight) or not weight.numel():
        return None
    storage = weight.untyped_storage()
    if not (_is_marked(weight) and storage in _stamps):
        _stamps.pop(storage, None)
        if _mark(weight, storage):
            _stamps[storage] = object()
        _latest = object()
    return _stamps.get(storage)


def _mark(weight: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    # NumPy writes unseen. A storage that it was ever given is not resizable, and each array holds a tensor of its own.
    holders = torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` itself is one
    if storage.is_shared() or (holders > 1 and not storage.resizable()):
        return False
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:  # The memory is not PyTorch's own.
        if not _is_private_file(storage.data_ptr()):
            return False
        storage._swap_data_ptr_(storage.clone())
        torch._lazy_clone(weight.detach())
    return True


def _is_private_file(address: int) -> bool:
    """Whether memory is a private mapping of a file, as that of a loaded checkpoint is. Its contents may move."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, stop = (int(end, 16) for end in span.split("-"))
        if start <= address < stop:
            return permissions.endswith("p") and inode != "0"
    return False


class Snapshot:
    """The state of some weights at one time. It does not keep them alive, and calls `on_free` if one is freed."""

    def __init__(self, weights: Sequence[torch.Tensor], on_free: Callable[[], None] = lambda: None) -> None:
        self._stamps = list(map(stamp, weights))
        self._storages = [weakref.ref(weight.untyped_storage(), lambda _: on_free()) for weight in weights]
        self._checked = _latest

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """Return the positions of those that may have changed. The weights must lie where they did."""
        if self._checked is _latest and all(map(_is_marked, weights)):
            return []
        changed = [
            at for at, (now, then) in enumerate(zip(map(stamp, weights), self._stamps)) if not now or now is not then
        ]
        self._checked = self._checked if changed else _latest
        return changed

    def freed(self) -> list[int]:
        return [at for at, storage in enumerate(self._storages) if storage() is None]
