"""The primitives of a `Schedule` that compute the same function by other arithmetic."""

from collections.abc import Sequence

from sketchtune.errors import ScheduleError
from sketchtune.schedule.forms import Forms
from sketchtune.schedule.primitives import attention_kernel, contractions, levels, online, requantising, scans, winograd
from sketchtune.schedule.queries import BlockRef, handles
from sketchtune.schedule.trace import BlockRV, ExprRV
from sketchtune.schedule.tracing import integer, primitive


class Algorithms(Forms):
    """Each takes a `version`, which the trace holds, so that a stored trace always replays as the same arithmetic."""

    @primitive
    def reassociate(self, block: BlockRef, order: Sequence[Sequence[int]], version: int = 1) -> None:
        """Contract a product's operands in this order, whether it is written as one nest or as a chain of stages.

        for i, l, j, k:                                    for j, l, k: P[j, l] += B[j, k] * C[k, l]
            Y[i, l] += A[i, j] * B[j, k] * C[k, l]   ->    for i, l, j: Y[i, l] += A[i, j] * P[j, l]

        That is the order `[[1, 2], [0, 1]]`. As in `numpy.einsum_path`, each step takes the operands at its positions
        out of the list, and appends their result. Floats get a guard, and are summed as written if they might overflow
        or underflow. `block` becomes the last stage.
        """  # fmt: skip
        self._record_version("reassociate", version)
        if not isinstance(order, list) or not all(isinstance(step, list) for step in order):
            raise ScheduleError(f"order must be a list of lists of positions, such as [[1, 2], [0, 1]], not {order!r}")
        steps = [[integer(position, "a position") for position in step] for step in order]
        self._commit_nested(contractions.reassociate(self._block(block), steps))

    @primitive
    def factor_scales(self, block: BlockRef, version: int = 1) -> BlockRV:
        """Sum a product of two dequantised factors in integers, and apply the scales to the sums.

        for j, b, k:                                             for j, b, k: P[j, b] += A[b, k] * B[j, b, k]
            Y[j] += (A[b, k] * s) * (B[j, b, k] * T[j, b])  ->   for j, b: Y[j] += P[j, b] * (s * T[j, b])

        Returns the block of the integer sums; `block` becomes the one that scales them.
        """  # fmt: skip
        self._record_version("factor_scales", version)
        return self._commit_block(*levels.factor_scales(self._block(block)))

    @primitive
    def fold_scales(self, block: BlockRef, version: int = 1) -> None:
        """Where a stage rounds a sum of scaled integers, multiply the scales and biases out in new stages ahead.

        A guard keeps the formula as written if they might overflow, as they do for a division by 0.
        """
        self._record_version("fold_scales", version)
        self._commit_nested(requantising.fold_scales(self._block(block)))

    @primitive
    def pad_levels(self, block: BlockRef, version: int = 1) -> None:
        """Make a stage that pads dequantised numbers with zeros pad their levels with the zero point instead."""
        self._record_version("pad_levels", version)
        self._commit(levels.pad_levels(self._block(block)), moves=True)

    @primitive
    def online_reduce(self, block: BlockRef, chunk: int, version: int = 1) -> None:
        """Take a maximum and the sums of `exp(x - maximum)` in one pass over chunks of this length, and merge those.

        for k: M = max(M, X[k])                 for c, k: m[c] = max(m[c], X[c * chunk + k])
        for k: S += exp(X[k] - M) * V[k]   ->   for c, k: s[c] += exp(X[c * chunk + k] - m[c]) * V[c * chunk + k]
                                                for c: M = max(M, m[c])
                                                for c: S += s[c] * exp(m[c] - M)

        `block` is the maximum. Stages that only these read, such as attention's scores, are cut into chunks too.
        """  # fmt: skip
        self._record_version("online_reduce", version)
        self._commit_nested(online.online_reduce(self._block(block), integer(chunk, "chunk")))

    @primitive
    def fuse_attention(
        self,
        block: BlockRef,
        method: str,
        warps: int | ExprRV = 1,
        tiles: int | ExprRV = 1,
        keys: int | ExprRV = 64,
        stages: int | ExprRV = 2,
        parts: int | ExprRV = 1,
        version: int = 1,
    ) -> None:
        """Compute attention on half floats in one kernel on tensor cores, by a running softmax over chunks of `keys`.

        for i, j, c: S[i, j] += Q[i, c] * K[j, c]            for each tile of rows:
        for i, j: M[i] = max(M[i], f(S[i, j]))                   for each chunk that the mask leaves:
        for i, j: W[i, j] = exp(f(S[i, j]) - M[i])      ->           S = f(Q K); raise M, and rescale L and O
        for i, j: L[i] += W[i, j]                                    W = exp(S - M); L += sum(W); O += W V
        for i, d, j: O[i, d] += W[i, j] * V[j, d]                write O / L, or whatever follows

        `block` is the maximum, and `method` is "mma", "wgmma" or "wgmma_tma". A block has `warps` warps or warpgroups,
        each with `tiles` instructions' rows. With several `parts`, blocks share the keys, and a second kernel merges.
        """  # fmt: skip
        self._record_version("fuse_attention", version)
        numbers = (integer(number, "each size of fuse_attention") for number in (warps, tiles, keys, stages, parts))
        tiling = attention_kernel.AttentionTiling(*numbers)
        self._commit_nested(attention_kernel.fuse_attention(self._block(block), str(method), tiling))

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
        self._record_version("winograd", version)
        sides = tile if isinstance(tile, Sequence) else [tile, tile]
        root, blocks = winograd.winograd(self._block(block), tuple(integer(side, "a tile's side") for side in sides))
        self._commit_nested(root)
        return handles(blocks)

    @primitive
    def split_scan(self, block: BlockRef, chunk: int, version: int = 1) -> list[BlockRV]:
        """Run a row's associative scan in independent chunks, each of which starts from the total of those before.

        Returns the blocks for the chunks' totals, their starts, the chunks, and any steps that are left.
        """
        self._record_version("split_scan", version)
        root, blocks = scans.split_scan(self._block(block), integer(chunk, "chunk"))
        self._commit_nested(root)
        return handles(blocks)
