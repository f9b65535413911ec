"""The primitives of a `Schedule` that leave the program as it is: they sample decisions, or find blocks and loops."""

from collections.abc import Sequence
from typing import Any, overload

from sketchtune.errors import ScheduleError
from sketchtune.ir.index import Symbolic
from sketchtune.ir.limits import NESTING
from sketchtune.ir.stmt import Block, For, substatements
from sketchtune.language.value import Value
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import child_blocks, key_of
from sketchtune.schedule.sampling import Options, PartitionedTiles, Tiles, Values
from sketchtune.schedule.trace import BlockRV, ExprRV, LoopRV
from sketchtune.schedule.tracing import Traced, drawn, integer, primitive

BlockRef = BlockRV | str


class Queries(Traced):
    # Sampling

    @primitive
    def sample_perfect_tile(
        self, loop: LoopRV, n: int, max_innermost_factor: int = 16, decision: Sequence[int] | None = None
    ) -> list[ExprRV]:
        """Draw `n` factors whose product is the loop's extent."""
        return list(map(ExprRV, self._decide(self._tiles(loop, n, max_innermost_factor, True), decision)))

    @primitive
    def sample_tile(self, loop: LoopRV, n: int, decision: Sequence[int] | None = None) -> list[ExprRV]:
        """Draw `n` factors whose product may exceed the loop's extent a little, so that a prime has tiles too."""
        return list(map(ExprRV, self._decide(self._tiles(loop, n, -1, False), decision)))

    @primitive
    def sample_partitioned_tile(
        self,
        loop: LoopRV,
        n: int,
        partition_pos: int = 0,
        innerpart_factor: int = 1,
        decision: Sequence[int] | None = None,
    ) -> list[ExprRV]:
        """Draw `n` factors of the loop's extent, of which those from `partition_pos` on hold `innerpart_factor`.

        If that does not divide the extent, the first factor is all of it.
        """
        tiles = self._tiles(loop, n, -1, True)
        position, multiple = integer(partition_pos, "partition_pos"), integer(innerpart_factor, "innerpart_factor")
        if not 0 <= position < tiles.levels or multiple < 1:
            raise ScheduleError(f"give a partition_pos from 0 to {tiles.levels - 1}, and a positive innerpart_factor")
        return list(map(ExprRV, self._decide(PartitionedTiles(tiles, position, multiple), decision)))

    def _tiles(self, loop: LoopRV, n: int, innermost: int, perfect: bool) -> Tiles:
        n, innermost = integer(n, "n"), integer(innermost, "max_innermost_factor")
        at = self._loop(loop)
        if n < 1 or at.loop.extent == 0 or innermost == 0:
            raise at.refusal(f"of {at.loop.extent} iterations has no {n} factors with the last at most {innermost}")
        if isinstance(at.loop.extent, Symbolic):
            raise at.refusal(f"runs to {at.loop.extent!r}, which has no factors yet; split it by [None, factor]")
        if n > NESTING:
            raise at.refusal(f"cannot become {n} loops, since no more than {NESTING} can be nested")
        return Tiles(at.loop.extent, n, innermost if innermost > 0 else 2 * at.loop.extent, perfect)

    @primitive
    def sample_categorical(
        self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
    ) -> ExprRV:
        """Draw one of the candidates. The decision is its position."""
        return ExprRV(candidates[self._decide(_options(candidates, probs), decision)])

    @primitive
    def sample_tuple(
        self, candidates: Sequence[Sequence[int]], probs: Sequence[float], decision: int | None = None
    ) -> list[ExprRV]:
        """Draw several numbers that go together, such as the sides of a register tile."""
        return [ExprRV(value) for value in candidates[self._decide(_options(candidates, probs), decision)]]

    @primitive
    def sample_choice(
        self, name: str, options: Sequence[int | str], usual: int | str | None = None, decision: int | str | None = None
    ) -> ExprRV:
        """Draw one of the options at a site with a name. They are sizes in ascending order, or words.

        The decision is the option itself. Mutation moves it to a neighbour, and transfer looks it up by the name.
        The `usual` option is tried first.
        """
        kinds = {type(option) for option in options} if isinstance(options, list) else set()
        if not isinstance(name, str) or kinds not in ({int}, {str}) or len(set(options)) < len(options):
            raise ScheduleError("give the site a name, and a list of different options: all whole numbers or all words")
        if usual is not None and usual not in options:
            raise ScheduleError(f"the usual decision {usual!r} is not among the options {options}")
        return ExprRV(self._decide(Values(tuple(options), usual), decision))

    @primitive
    def sample_compute_location(
        self, block: BlockRef, decision: int | None = None, *, max_instances: int | None = None
    ) -> LoopRV:
        """Draw a place for `compute_at`: inline (-2), where it is (-1), or a loop around its consumers."""
        choices, loops = finding.locations(self._block(block), max_instances)
        position = self._decide(choices, decision)
        return LoopRV(loops[position].var if position >= 0 else position)

    # Finding

    @primitive
    def get_block(self, name: str, func_name: str | None = None, *, position: int | None = None) -> BlockRV:
        """Find a block by name. The trace holds its `position`, and so replays on a program with other names."""
        if position is not None and not 0 <= integer(position, "position") < len(self._blocks):
            raise ScheduleError(f"the program has no block at position {position}; is the trace this program's?")
        block = self._block(name if position is None else BlockRV(self._blocks[position])).block
        self._amendments = {"name": block.name, "position": self._blocks.index(block.definition.identity)}
        return BlockRV(block.definition.identity)

    get_sblock = get_block

    def find(self, block: Block) -> BlockRV:
        """Return the handle of a `Block` node of `func`, even if its name is not unique."""
        return self.get_block(block.name, position=self._blocks.index(block.definition.identity))

    @primitive
    def get_loops(self, block: BlockRef) -> list[LoopRV]:
        at = self._block(block)
        return [LoopRV(loop.var) for loop in at.loops] if len(at.path) > 1 else []

    @primitive
    def get_child_blocks(self, block_or_loop: BlockRef | LoopRV) -> list[BlockRV]:
        return handles(child_blocks(substatements(self.cursor(block_or_loop).path[-1])))

    @primitive
    def get_producers(self, block: BlockRef) -> list[BlockRV]:
        return handles(finding.producers(self._block(block)))

    @primitive
    def get_consumers(self, block: BlockRef) -> list[BlockRV]:
        return handles(finding.consumers(self._block(block)))

    @primitive
    def get_output_blocks(self, scope_block: BlockRef) -> list[BlockRV]:
        """The blocks in a block that write a buffer from outside it. For the root, those that write a parameter."""
        return handles(finding.outputs(self._block(scope_block)))

    @overload
    def get(self, rv: BlockRef) -> Block: ...
    @overload
    def get(self, rv: LoopRV) -> For: ...
    @overload
    def get(self, rv: Value) -> int: ...
    def get(self, rv: BlockRef | LoopRV | Value) -> Any:
        """Return the current block, loop or number that a handle stands for."""
        return drawn(rv) if isinstance(rv, Value) else self.cursor(rv).path[-1]


def handles(blocks: list[Block]) -> list[BlockRV]:
    return [BlockRV(key_of(block)) for block in blocks]


def _options(candidates: Sequence[Any], probs: Sequence[float]) -> Options:
    are_lists = isinstance(candidates, list) and isinstance(probs, list) and len(candidates) == len(probs)
    if not (are_lists and all(isinstance(p, int | float) and p >= 0 for p in probs) and any(probs)):
        raise ScheduleError("give one probability for each candidate, none negative and not all 0")
    return Options(tuple(probs))
