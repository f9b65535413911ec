"""Knowing whether a weight has changed since it was packed, without reading it all.

A tensor's version counter misses writes through `.data`. So its storage gets a hook, which PyTorch clears before
any operator, alias or export may write there. A weight with an export that is still alive gets none, and is not packed.
An address that was kept as a number leaves no trace, so some of the weight's bytes are compared as well.
"""

import ctypes
import operator
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from sketchtune.importers.torch.exports import Census
from sketchtune.importers.torch.storages import IDLE_HOOK, fields_of, lenders_deleter, usual_fields
from sketchtune.importers.torch.tensors import why_unreadable

SAMPLE = 64  # bytes, a cache line, at the start, the middle and the end of a storage


class Stamp:
    """A hooked storage at one time. It may be asked only while that storage lives."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.fields = fields = fields_of(storage)
        fields.materializer, fields.checks_writes = IDLE_HOOK, True
        size = min(SAMPLE, fields.nbytes)
        starts = {0, (fields.nbytes - size) // 2, fields.nbytes - size}
        self.samples = [(ctypes.c_char * size).from_address(fields.data + start) for start in starts]
        self._address, self._state = fields.data, (bytes(fields), b"".join(self.samples))

    def holds(self) -> bool:
        return bytes(self.fields) == self._state[0] and b"".join(self.samples) == self._state[1]

    def has_moved(self) -> bool:
        return bool(self.fields.data != self._address)


_stamps: weakref.WeakKeyDictionary[torch.UntypedStorage, Stamp] = weakref.WeakKeyDictionary()
_latest = object()  # is new whenever a storage is stamped: a hook that is there may otherwise be a later one


def stamps(weights: Sequence[torch.Tensor], references: int) -> list[Stamp | None]:
    """Return for each weight a stamp that is the same until it may have been written, or None if that cannot be seen.

    The running call holds so many `references` to each.
    """
    census = Census(references)
    return [_stamp(weight, census) for weight in weights]


def _stamp(weight: torch.Tensor, census: Census) -> Stamp | None:
    global _latest
    if why_unreadable(weight) or not weight.numel():
        return None
    storage = weight.untyped_storage()
    if not (storage in _stamps and _stamps[storage].holds()):
        _stamps.pop(storage, None)
        if not census.may_be_exported(weight) and _take_over(storage):
            _stamps[storage], _latest = Stamp(storage), object()
    return _stamps.get(storage)


def _take_over(storage: torch.UntypedStorage) -> bool:
    """Return whether a storage's memory is PyTorch's alone, after moving it there if it is a mapped checkpoint's."""
    fields, usual = fields_of(storage), usual_fields()
    if not usual or storage.is_shared() or not fields.data or fields.materializer not in (None, IDLE_HOOK):
        return False
    if fields.deleter not in (usual.deleter, lenders_deleter(), None) and _is_private_file(fields.data):
        storage._swap_data_ptr_(storage.clone())
    return bool(fields.deleter == usual.deleter)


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

    def __init__(self, weights: Sequence[torch.Tensor], references: int, on_free: Callable[[], None]) -> None:
        self._references, self._stamps = references, stamps(weights, references)
        self._storages = [weakref.ref(weight.untyped_storage(), lambda _: on_free()) for weight in weights]
        self._checked = _latest if all(self._stamps) else None
        self._fields = [stamp.fields for stamp in self._stamps if stamp]
        self._samples = [sample for stamp in self._stamps if stamp for sample in stamp.samples]
        self._state = b"".join(self._fields), b"".join(self._samples)

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """Return the positions of those that may have changed. The weights must lie where they did."""
        if (
            self._checked is _latest
            and all(map(operator.is_, map(torch.Tensor.untyped_storage, weights), map(operator.call, self._storages)))
            and b"".join(self._fields) == self._state[0]
            and b"".join(self._samples) == self._state[1]
        ):
            return []
        pairs = zip(stamps(weights, self._references), self._stamps)
        changed = [at for at, (now, then) in enumerate(pairs) if not now or now is not then]
        self._checked = self._checked if changed else _latest
        return changed

    def freed(self) -> list[int]:
        """Return the positions of those whose memory has been given back, with their storage or by resizing that."""
        alive = list(map(operator.call, self._storages))
        return [at for at, stamp in enumerate(self._stamps) if alive[at] is None or (stamp and stamp.has_moved())]
