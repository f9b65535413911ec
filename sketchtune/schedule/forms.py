"""The primitives of a `Schedule` that spell a stage in another way, and leave its arithmetic as it is."""

from collections.abc import Sequence

from sketchtune.errors import ScheduleError
from sketchtune.schedule.primitives import axes, merging
from sketchtune.schedule.primitives.cursor import key_of
from sketchtune.schedule.queries import BlockRef, Queries
from sketchtune.schedule.trace import BlockRV
from sketchtune.schedule.tracing import integer, primitive


class Forms(Queries):
    @primitive
    def split_axis(self, block: BlockRef, position: int, factor: int, *, ragged: bool = False) -> None:
        """Split an axis of a stage in two, such as a convolution's channels into groups and the channels of each."""
        numbers = integer(position, "position"), integer(factor, "factor")
        self._commit(axes.split_axis(self._block(block), *numbers, bool(ragged)), moves=True)

    @primitive
    def reorder_axes(self, block: BlockRef, order: Sequence[int]) -> None:
        """Put a stage's axes, given by their positions, in this order."""
        if not isinstance(order, list):
            raise ScheduleError(f"reorder_axes: order must be a list of positions, such as [1, 0], not {order!r}")
        positions = [integer(position, "each position in order") for position in order]
        self._commit(axes.reorder_axes(self._block(block), positions), moves=True)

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
