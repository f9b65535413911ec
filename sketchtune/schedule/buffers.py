"""The primitives of a `Schedule` that copy a buffer, or change how one is stored."""

from collections.abc import Callable, Sequence
from typing import Any

from sketchtune.analysis.access import reads, writes
from sketchtune.errors import ScheduleError
from sketchtune.schedule.algorithms import Algorithms
from sketchtune.schedule.primitives import caches, placement, reductions, reindexing, rolling, storage, tables
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.queries import BlockRef, handles
from sketchtune.schedule.trace import BlockRV, ExprRV, LoopRV
from sketchtune.schedule.tracing import integer, primitive


class Buffers(Algorithms):
    # Caches

    @primitive
    def cache_read(
        self,
        block: BlockRef,
        read_buffer_index: int | str,
        storage_scope: str,
        consumer_blocks: Sequence[BlockRef] | None = None,
    ) -> BlockRV:
        at, consumers = self._block(block), self._consumers(consumer_blocks)
        position = self._position(at, "read", "read_buffer_index", read_buffer_index)
        return self._commit_block(*caches.cache_read(at, position, _scope(storage_scope), consumers))

    @primitive
    def cache_write(
        self,
        block: BlockRef,
        write_buffer_index: int | str,
        storage_scope: str,
        consumer_blocks: Sequence[BlockRef] | None = None,
    ) -> BlockRV:
        at, consumers = self._guarded(block), self._consumers(consumer_blocks)
        position = self._position(at, "write", "write_buffer_index", write_buffer_index)
        return self._commit_block(*caches.cache_write(at, position, _scope(storage_scope), consumers))

    @primitive
    def cache_inplace(self, block: BlockRef, read_buffer_index: int | str, storage_scope: str) -> list[BlockRV]:
        """Make a block update a cache in the place of a buffer. Returns the blocks that copy in and that copy out."""
        at = self._block(block)
        position = self._position(at, "read", "read_buffer_index", read_buffer_index)
        root, copies = caches.cache_inplace(at, position, _scope(storage_scope))
        self._commit_nested(root)
        return handles(copies)

    @primitive
    def read_at(self, loop: LoopRV, block: BlockRef, read_buffer_index: int | str, storage_scope: str) -> BlockRV:
        """Cache what each iteration of a loop reads of a buffer: `cache_read` and `compute_at` in one step."""
        at, target = self._under(loop, block)
        position = self._position(at, "read", "read_buffer_index", read_buffer_index)
        return self._commit_block(*placement.read_at(at, target, position, _scope(storage_scope)))

    @primitive
    def write_at(self, loop: LoopRV, block: BlockRef, write_buffer_index: int | str, storage_scope: str) -> BlockRV:
        """Cache what each iteration of a loop writes: `cache_write` and `reverse_compute_at` in one step."""
        at, target = self._under(loop, block)
        position = self._position(at, "write", "write_buffer_index", write_buffer_index)
        return self._commit_block(*placement.write_at(at, target, position, _scope(storage_scope)))

    def _under(self, loop: LoopRV, block: BlockRef) -> tuple[Cursor, Cursor]:
        at, target = self._guarded(block), self._loop(loop)
        reductions.require_around(at, target)
        return at, target

    @primitive
    def reindex(self, block: BlockRef, buffer: tuple[str, int] | str) -> BlockRV:
        """Put a copy between a block and a buffer, with a dimension for each axis that the block indexes it by."""
        at = self._guarded(block)
        return self._commit_block(*reindexing.reindex(at, *self._side_and_position(at, buffer)))

    @primitive
    def reindex_cache_read(
        self, block: BlockRef, read_buffer_index: int | str, storage_scope: str, index_map: Callable[..., Any]
    ) -> BlockRV:
        """Make a block read a cache, at the indices that the map makes of its axes."""
        return self._reindex_cache(block, "read", read_buffer_index, storage_scope, index_map)

    @primitive
    def reindex_cache_write(
        self, block: BlockRef, write_buffer_index: int | str, storage_scope: str, index_map: Callable[..., Any]
    ) -> BlockRV:
        """Make a block write a cache, at the indices that the map makes of its axes."""
        return self._reindex_cache(block, "write", write_buffer_index, storage_scope, index_map)

    def _reindex_cache(
        self, block: BlockRef, side: str, buffer: int | str, scope: str, index_map: Callable[..., Any]
    ) -> BlockRV:
        at = self._guarded(block)
        position = self._position(at, side, f"{side}_buffer_index", buffer)
        layout = self._index_map(index_map, len(at.definition.axes))
        return self._commit_block(*reindexing.reindex_cache(at, side, position, _scope(scope), layout))

    @primitive
    def cache_index(self, block: BlockRef, storage_scope: str, cse_thresh: int = 0) -> list[BlockRV]:
        """Work out ahead, in tables, the indices and conditions that a block computes at least `cse_thresh` times."""
        root, made = tables.cache_index(self._block(block), _scope(storage_scope), integer(cse_thresh, "cse_thresh"))
        self._commit_nested(root)
        return handles(made)

    # Storage

    @primitive
    def transform_layout(
        self,
        block: BlockRef,
        buffer: tuple[str, int] | str,
        index_map: Callable[..., Any],
        pad_value: float | None = None,
        *,
        assume_injective_transform: bool = False,
    ) -> None:
        """Lay out `("read", 0)`, `("write", 0)` or a named buffer anew. Padding is never read, so it needs no value."""
        at = self._block(block)
        side, position = self._side_and_position(at, buffer)
        layout = self._index_map(index_map, len(caches.buffer_at(at, side, position).shape))
        root, copy = storage.transform_layout(at, side, position, layout)
        if copy:
            self._commit_block(root, copy)
        else:
            self._commit(root, moves=True)
        self._amendments["pad_value"] = None

    @primitive
    def set_scope(self, block: BlockRef, buffer_index: int | str, storage_scope: str) -> None:
        at = self._block(block)
        position = self._position(at, "write", "buffer_index", buffer_index)
        self._commit(storage.set_scope(at, position, _scope(storage_scope)))

    @primitive
    def storage_align(
        self, block: BlockRef, buffer_index: int, axis: int, factor: int | ExprRV, offset: int | ExprRV
    ) -> None:
        numbers = [integer(value, "each number of storage_align") for value in (buffer_index, axis, factor, offset)]
        self._commit(storage.storage_align(self._block(block), *numbers))

    @primitive
    def rolling_buffer(self, block: BlockRef, write_buffer_index: int) -> None:
        """After `compute_at`, compute only the rows that are new in each iteration, and keep the others in a ring."""
        self._commit(rolling.rolling_buffer(self._block(block), integer(write_buffer_index, "write_buffer_index")))

    @primitive
    def unsafe_set_dtype(self, block: BlockRef, buffer_index: int, dtype: str) -> None:
        """Store an intermediate in another type. This changes results."""
        self._commit(storage.unsafe_set_dtype(self._block(block), integer(buffer_index, "buffer_index"), dtype))

    @primitive
    def hoist_cast(self, block: BlockRef, buffer_index: int, dtype: str) -> None:
        """Store an intermediate in the type that all its readers cast it to. Results stay the same."""
        self._commit(storage.hoist_cast(self._block(block), integer(buffer_index, "buffer_index"), dtype))

    def _consumers(self, blocks: Sequence[BlockRef] | None) -> list[Cursor]:
        if not isinstance(blocks, list | None):
            raise ScheduleError("consumer_blocks must be a list of blocks; put a single one in a list")
        return [self._block(block) for block in blocks or ()]

    def _side_and_position(self, at: Cursor, buffer: tuple[str, int] | str) -> tuple[str, int]:
        if isinstance(buffer, str):
            side = "write" if any(written.name == buffer for written in writes(at.definition)) else "read"
            buffer = side, self._position(at, side, "buffer", buffer)
        if not isinstance(buffer, list | tuple) or len(buffer) != 2:
            raise ScheduleError(f'name the buffer, or give ("read", 0) or ("write", 0), not {buffer!r}')
        self._amendments["buffer"] = [buffer[0], position := integer(buffer[1], "the buffer's index")]
        return buffer[0], position

    def _position(self, at: Cursor, side: str, parameter: str, buffer: int | str) -> int:
        """Turn a buffer's name into its position. The trace holds that, since names may differ in a replay."""
        if not isinstance(buffer, str):
            return integer(buffer, parameter)
        names = [found.name for found in (reads if side == "read" else writes)(at.definition)]
        if buffer not in names:
            raise at.refusal(f"does not {side} {buffer!r}; it {side}s {', '.join(names) or 'nothing'}")
        self._amendments[parameter] = names.index(buffer)
        return names.index(buffer)


def _scope(scope: str) -> str:
    kinds = "global", "shared", "local", "warp", "wmma", "wgmma"
    if not isinstance(scope, str) or scope.partition(".")[0] not in kinds:
        raise ScheduleError(f'{scope!r} is no storage scope; use "global", "shared" or "local"')
    return scope
