"""The primitives of a `Schedule` that spell a stage in another way, and leave its arithmetic as it is."""

from sketchtune.schedule.primitives import packing
from sketchtune.schedule.queries import BlockRef, Queries
from sketchtune.schedule.tracing import integer, primitive


class Forms(Queries):
    @primitive
    def split_axis(self, block: BlockRef, position: int, factor: int) -> None:
        """Split an axis of a product in two, such as a convolution's channels into groups and the channels of each."""
        numbers = integer(position, "position"), integer(factor, "factor")
        self._commit(packing.split_axis(self._block(block), *numbers), moves=True)
