"""The primitives of a `Schedule` that spell a stage in another way, and leave its arithmetic as it is."""

from collections.abc import Callable, Sequence
from typing import Any

from sketchtune.errors import ScheduleError
from sketchtune.schedule.primitives import axes, independent_loops, inference, merging, scans
from sketchtune.schedule.primitives.cursor import key_of
from sketchtune.schedule.queries import BlockRef, Queries, handles
from sketchtune.schedule.trace import BlockRV
from sketchtune.schedule.tracing import integer, primitive


class Forms(Queries):
    @primitive
    def infer_blocks(self, version: int = 1) -> None:
        """Give plain loops their blocks: split each nest where that is legal, and make reductions of accumulators.

        The blocks of a nest that holds more than one are replaced. The new ones are named after what they write.
        """
        self._record_version("infer_blocks", version)
        self._commit_nested(inference.infer_blocks(self._root))

    @primitive
    def hoist_independent_loops(self, block: BlockRef, version: int = 1) -> list[BlockRV]:
        """Move the loops that carry no dependence to the outside of a block's nest, around one new block: a row.

        Returns that block; or, if no loop is independent throughout, one for each nest inside that has such loops.
        """
        self._record_version("hoist_independent_loops", version)
        root, rows = independent_loops.hoist_independent_loops(self._block(block))
        self._commit_nested(root)
        return handles(rows)

    @primitive
    def carry_in_scalars(self, block: BlockRef) -> None:
        """Where a loop in the block reads the element that its last iteration wrote, keep that value in a scalar."""
        self._commit(scans.carry_in_scalars(self._block(block)), moves=True)

    @primitive
    def split_axis(self, block: BlockRef, position: int, factor: int, *, ragged: bool = False) -> None:
        """Split an axis of a stage in two, such as a convolution's channels into groups and the channels of each."""
        numbers = integer(position, "position"), integer(factor, "factor")
        self._commit(axes.split_axis(self._block(block), *numbers, bool(ragged)), moves=True)

    @primitive
    def reorder_axes(self, block: BlockRef, order: Sequence[int]) -> None:
        """Put a stage's axes, given by their positions, in this order, and its loops too."""
        self._commit(axes.reorder_axes(self._block(block), _positions(order)), moves=True)

    @primitive
    def reorder_block_iter_var(self, block: BlockRef, new_order: Sequence[int]) -> None:
        """Put a block's axes in this order. Its loops stay as they are."""
        self._commit(axes.reorder_block_iter_var(self._block(block), _positions(new_order)))

    @primitive
    def transform_block_layout(self, block: BlockRef, index_map: Callable[..., Any]) -> None:
        """Give a stage the axes that a map makes of its own, and a new loop for each."""
        at = self._block(block)
        self._commit(axes.transform_block_layout(at, self._index_map(index_map, len(at.definition.axes))), moves=True)

    @primitive
    def trim_axis(self, block: BlockRef, position: int) -> None:
        """Keep only those steps of a reduction axis whose terms are not padding, nor zeros between the elements.

        A product with such a zero is dropped even where its other factor is infinite or NaN.
        """
        self._commit(axes.trim_axis(self._block(block), integer(position, "position")), moves=True)

    @primitive
    def unroll_axis(self, block: BlockRef, position: int) -> BlockRV:
        """Write out a short axis of a reduction in its body. Returns the block that now writes the output."""
        root, writer = axes.unroll_axis(self._block(block), integer(position, "position"))
        self._commit_nested(root)
        return BlockRV(key_of(writer))

    @primitive
    def merge_reductions(self, block: BlockRef, target: BlockRef) -> None:
        """Move a reduction into the `target`, which has the same axes, so that the two share one pass."""
        self._commit(merging.merge_reductions(self._block(target), self._block(block)), moves=True)

    def _record_version(self, name: str, version: int) -> None:
        """Put the version in the trace even where it is the default. So far, each step has only the first."""
        if integer(version, "version") != 1:
            raise ScheduleError(f"there is no version {version} of {name}; a newer sketchtune may have it")
        self._amendments["version"] = 1


def _positions(order: Sequence[int]) -> list[int]:
    if not isinstance(order, list):
        raise ScheduleError(f"the order must be a list of positions, such as [1, 0], not {order!r}")
    return [integer(position, "each position in the order") for position in order]
