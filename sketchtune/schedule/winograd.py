"""The primitive of a `Schedule` that computes a 3x3 convolution by Winograd's algorithm."""

from collections.abc import Sequence

from sketchtune.errors import ScheduleError
from sketchtune.schedule.primitives import winograd
from sketchtune.schedule.queries import BlockRef, Queries, handles
from sketchtune.schedule.trace import BlockRV
from sketchtune.schedule.tracing import integer, primitive


class Winograd(Queries):
    @primitive
    def winograd(self, block: BlockRef, tile: int | Sequence[int], version: int = 1) -> list[BlockRV]:
        """Compute a float32 3x3 convolution of stride 1 with fewer multiplications, in tiles of results.

        for y, x, o, i, j, c:           taps = W, in panels of output channels; scales = max |taps|
            Y[y, x, o] += (       ->    for c, o: filters[:, c, o] = G taps G'
                X[y + i, x + j, c]      image = X, with its channels last, and padded to whole tiles
                * W[i, j, c, o]         for t, c: spread[:, t, c] = B' image[tile t] B
            )                           for p, t, o, c: products[p, t, o] += spread[p, t, c] * filters[p, c, o]
                                        for t, o: sums[tile t] = A' products[:, t, o] A, or else the direct sum
                                        Y = sums

        `tile` is 2 or 4, or such a height and width. Returns these eight blocks; `block` becomes the product.
        """  # fmt: skip
        if integer(version, "version") != 1:
            raise ScheduleError(f"there is no version {version} of winograd; a newer sketchtune may have it")
        sides = tile if isinstance(tile, Sequence) else [tile, tile]
        root, blocks = winograd.winograd(self._block(block), tuple(integer(side, "a tile's side") for side in sides))
        self._commit_nested(root)
        self._amendments = {"version": version}
        return handles(blocks)
