"""`Schedule`: TVM's primitives under TVM's names. The rewrites themselves, with pictures, are in `primitives/`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sketchtune.errors import ScheduleError
from sketchtune.ir.instructions import INSTRUCTIONS
from sketchtune.ir.stmt import Block
from sketchtune.language.func import PrimFunc
from sketchtune.language.module import IRModule, function_of
from sketchtune.schedule.buffers import Buffers
from sketchtune.schedule.intrinsics import definition_of, from_definition, registered
from sketchtune.schedule.primitives import (
    conditions,
    histograms,
    inlining,
    levels,
    marks,
    merging,
    packing,
    pads,
    partitions,
    placement,
    reductions,
    scatters,
    selections,
    tiles,
    zero_points,
)
from sketchtune.schedule.primitives import loops as reshaping
from sketchtune.schedule.primitives.cursor import Cursor, Refusal, key_of
from sketchtune.schedule.queries import BlockRef, handles
from sketchtune.schedule.sampling import INLINE, ROOT
from sketchtune.schedule.trace import BlockRV, ExprRV, LoopRV, Trace, map_leaves
from sketchtune.schedule.tracing import Traced, drawn, integer, primitive


class Schedule(Buffers):
    """A program and the primitives applied to it so far. Only `unsafe_set_dtype` is meant to change its result.

    Any other that cannot prove that it keeps the result raises `ScheduleError` and changes nothing.
    """

    def __init__(
        self,
        func: PrimFunc | Any,
        seed: int | None = None,
        *,
        debug_mask: object = None,
        error_render_level: str = "",
        enable_check: bool = True,
    ) -> None:
        """Of a module, or a dict, the work starts on "main" or else the first. TVM's debugging options are ignored."""
        functions = dict(func) if isinstance(func, Mapping) and func else {"main": function_of(func)}
        name = "main" if "main" in functions else next(iter(functions))
        super().__init__(functions[name], seed)
        self.func_working_on: str = name
        # A module's functions. One that has been worked on is a schedule, as it was when it was left.
        self._functions: dict[str, Any] = functions

    def work_on(self, func_name: str) -> None:
        """Turn to another function of the module. `func` and `trace` are then that one's, until the next turn."""
        if func_name not in self._functions:
            raise ScheduleError(f"there is no function {func_name!r}; the module has {', '.join(self._functions)}")
        if func_name != self.func_working_on:
            functions = self._functions | {self.func_working_on: copy.copy(self)}
            other = functions[func_name]
            state = vars(other.copy() if isinstance(other, Traced) else Traced(other, None))
            vars(self).update(state, decider=self.decider, func_working_on=func_name, _functions=functions)

    def _turn_to(self, func_name: str | None) -> None:
        if func_name is not None and len(self._functions) > 1:
            self.work_on(func_name)

    @property
    def mod(self) -> IRModule:
        functions = self._functions | {self.func_working_on: self}
        return IRModule({name: each.func if isinstance(each, Traced) else each for name, each in functions.items()})

    def show(self) -> None:
        """Print the program and the trace that made it."""
        self.mod.show()
        self.trace.show()

    def __repr__(self) -> str:
        return self.func.script()

    def __reduce__(self) -> tuple[Any, ...]:
        """A schedule pickles as the script and the trace of each function."""
        functions = self._functions | {self.func_working_on: self}
        traced = {name: each if isinstance(each, Traced) else Traced(each, 0) for name, each in functions.items()}
        stored = {name: (each.original, each.trace.as_json()) for name, each in traced.items()}
        return _restore, (stored, self.func_working_on)

    # Loops

    @primitive
    def split(
        self,
        loop: LoopRV,
        factors: Sequence[int | ExprRV | None],
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[LoopRV]:
        """Split a loop. One factor may be None. If they do not divide it there is a guard, whatever the flags say."""
        root, parts = reshaping.split(self._loop(loop), _factors(factors))
        self._commit(root)
        return [LoopRV(var) for var in parts]

    @primitive
    def fuse(self, *loops: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
        if not loops:
            raise ScheduleError("fuse: give at least one loop")
        root, fused = reshaping.fuse([self._loop(loop) for loop in loops])
        self._commit(root)
        return LoopRV(fused)

    @primitive
    def loop_partition(
        self, loop: LoopRV, factors: Sequence[int | ExprRV | None], preserve_unit_iters: bool = True
    ) -> list[LoopRV]:
        """Cut a loop into consecutive loops of these lengths. A None, or else one more loop, takes the rest."""
        root, parts = partitions.loop_partition(self._loop(loop), _factors(factors))
        self._commit_nested(root)
        return [LoopRV(var) for var in parts]

    @primitive
    def merge(self, *loops: LoopRV) -> LoopRV:
        """Make one loop of several of the same extent, which holds their bodies in the order given."""
        if len(loops) < 2:
            raise ScheduleError("merge: give at least two loops")
        root, merged = merging.merge([self._loop(loop) for loop in loops])
        self._commit(root, moves=True)
        return LoopRV(merged)

    @primitive
    def reorder(self, *loops: LoopRV) -> None:
        if loops:
            self._commit(reshaping.reorder([self._loop(loop) for loop in loops]), moves=True)

    @primitive
    def add_unit_loop(self, block_or_loop: BlockRef | LoopRV) -> LoopRV:
        root, unit = reshaping.add_unit_loop(self.cursor(block_or_loop))
        self._commit(root)
        return LoopRV(unit)

    @primitive
    def parallel(self, loop: LoopRV) -> None:
        self._commit(marks.mark(self._loop(loop), "parallel"))

    @primitive
    def vectorize(self, loop: LoopRV) -> None:
        self._commit(marks.mark(self._loop(loop), "vectorized"))

    @primitive
    def unroll(self, loop: LoopRV) -> None:
        self._commit(marks.mark(self._loop(loop), "unroll"))

    @primitive
    def bind(self, loop: LoopRV, thread_axis: str) -> None:
        self._commit(marks.mark(self._loop(loop), "thread_binding", thread_axis))

    # Placement

    @primitive
    def compute_at(self, block: BlockRef, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1) -> None:
        """Move a producer under a loop of its consumers, to compute what one iteration needs."""
        self._move(placement.compute_at, inlining.compute_inline, block, loop, preserve_unit_loops, index)

    @primitive
    def reverse_compute_at(
        self, block: BlockRef, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Move a consumer under a loop of its producers, to use what one iteration makes."""
        self._move(
            placement.reverse_compute_at, inlining.reverse_compute_inline, block, loop, preserve_unit_loops, index
        )

    def _move(
        self,
        move: Callable[[Cursor, Cursor, bool, int], Block],
        inline: Callable[[Cursor], Block],
        block: BlockRef,
        loop: LoopRV,
        unit_loops: bool,
        index: int,
    ) -> None:
        location = getattr(loop, "value", None)
        if location == INLINE:
            self._commit(inline(self._guarded(block)), moves=True)
        elif location != ROOT:
            self._commit(conditions.as_guards(self._loop(loop)))
            at = self._guarded(block)
            self._commit(move(at, self._loop(loop), bool(unit_loops), integer(index, "index")), moves=True)
        else:
            self._block(block)

    @primitive
    def compute_inline(self, block: BlockRef) -> None:
        self._commit(inlining.compute_inline(self._guarded(block)), moves=True)

    @primitive
    def reverse_compute_inline(self, block: BlockRef, *, producer: BlockRef | None = None) -> None:
        """Merge a block into its producer. If it has several, say which; the others must have finished by then."""
        self._guarded(block)
        source = None if producer is None else self._guarded(producer)
        self._commit(inlining.reverse_compute_inline(self._block(block), source), moves=True)

    # Padding

    @primitive
    def decompose_padding(self, block: BlockRef, loop: LoopRV) -> BlockRV:
        """Fill in a block's padding just before `loop`, and leave it the inside. Returns the block that fills."""
        at = self._guarded(block)
        return self._commit_block(*pads.decompose_padding(at, self._loop(loop)))

    def can_decompose_padding(self, block: BlockRef, loop: LoopRV) -> bool:
        try:
            self.copy().decompose_padding(block, loop)
        except Refusal:
            return False
        return True

    @primitive
    def pad_einsum(self, block: BlockRef, padding: Sequence[int | ExprRV]) -> None:
        """Lengthen each axis of a block to a multiple of its number, on padded copies of the buffers."""
        if not isinstance(padding, list):
            raise ScheduleError(f"pad_einsum: padding must be a list with a number for each axis, not {padding!r}")
        multiples = [integer(number, "each number in padding") for number in padding]
        self._commit_nested(pads.pad_einsum(self._block(block), multiples))

    # Reductions

    @primitive
    def fuse_reduction_epilogue(self, reduction_block: BlockRef, epilogue_block: BlockRef) -> None:
        """Make a bias the init of the sum that it is added to. Any other epilogue follows each finished sum."""
        self._guarded(epilogue_block)
        source = self._guarded(reduction_block)
        self._commit(placement.fuse_reduction_epilogue(source, self._block(epilogue_block)), moves=True)

    @primitive
    def decompose_reduction(self, block: BlockRef, loop: LoopRV) -> BlockRV:
        """Move the init into a block of its own, just before `loop`, and return that block."""
        return self._commit_block(*reductions.decompose_reduction(self._block(block), self._loop(loop)))

    @primitive
    def rfactor(self, loop: LoopRV, factor_axis: int) -> BlockRV:
        """Keep one partial result for each iteration of a reduction loop, and return the block that makes them."""
        return self._commit_block(*reductions.rfactor(self._loop(loop), integer(factor_axis, "factor_axis")))

    @primitive
    def skip_zero_terms(self, block: BlockRef) -> None:
        """Leave out the terms of a sum that a condition makes 0, even where the other factor is infinite or NaN."""
        self._commit(reductions.skip_zero_terms(self._block(block)))

    @primitive
    def decompose_argmax(self, block: BlockRef, chunk: int | None = None) -> None:
        """Find the best term of an argmax or argmin by plain reductions: over the whole row, or first over chunks."""
        length = None if chunk is None else integer(chunk, "chunk")
        self._commit_nested(selections.decompose_argmax(self._block(block), length))

    # Scatters

    @primitive
    def privatize(self, loop: LoopRV) -> list[BlockRV]:
        """Give each iteration bins of its own. Returns, for each buffer, the blocks that clear and that merge them."""
        root, made = scatters.privatize(self._loop(loop))
        self._commit_nested(root)
        return handles(made)

    @primitive
    def partition_scatter(self, loop: LoopRV, parts: int | ExprRV) -> LoopRV:
        """Repeat a scatter for each part of its output, with only the updates to that part. Returns the new loop."""
        root, owner = scatters.partition_scatter(self._loop(loop), integer(parts, "parts"))
        self._commit(root, moves=True)
        return LoopRV(owner)

    @primitive
    def count_in_pairs(self, loop: LoopRV) -> list[BlockRV]:
        """Count labels two at a time in a table. Returns the blocks that count, and sum its rows and its columns."""
        root, made = histograms.count_in_pairs(self._loop(loop))
        self._commit_nested(root)
        return handles(made)

    @primitive
    def cache_label(self, block: BlockRef) -> BlockRV:
        """Work out a scatter's index and condition in a stage of its own, which can have vectors, and return that."""
        return self._commit_block(*histograms.cache_label(self._block(block)))

    # Tiles and intrinsics

    @primitive
    def pack_operands(
        self,
        block: BlockRef,
        groups: Sequence[Sequence[int]],
        multiples: Sequence[int | ExprRV],
        *,
        layouts: Sequence[Sequence[int]] | None = None,
        dtypes: Sequence[str] | None = None,
    ) -> list[BlockRV]:
        """Fuse each group of a product's axes, and pad it. Returns the copies of the two factors, and of the sums."""
        if not isinstance(dtypes, list | None) or (dtypes is not None and len(dtypes) != 2):
            raise ScheduleError(f"pack_operands: dtypes must be a list with one for each factor, not {dtypes!r}")
        (sizes,), orders = _rows([multiples], "multiples"), None if layouts is None else _rows(layouts, "layouts")
        root, copies = packing.pack_operands(self._block(block), _rows(groups, "groups"), sizes, orders, dtypes)
        self._commit_nested(root)
        return handles(copies)

    @primitive
    def shift_factor(self, block: BlockRef, position: int) -> BlockRV:
        """Move a product's factor 0 or 1 from int8 to uint8, or back. Returns the block of the correcting sums."""
        return self._commit_block(*zero_points.shift_factor(self._block(block), integer(position, "position")))

    @primitive
    def factor_zero_point(self, block: BlockRef, position: int) -> BlockRV:
        """Take the zero point out of an integer product's factor 0 or 1. Returns the block of the correcting sums."""
        return self._commit_block(*zero_points.factor_zero_point(self._block(block), integer(position, "position")))

    @primitive
    def pack_bits(self, block: BlockRef, read_buffer_index: int, position: int, dtype: str, run: int = 1) -> BlockRV:
        """Pack the small integers that a block makes of one of its reads in words, along the axis at `position`.

        The block then unpacks them. One field of `run` neighbouring words holds neighbours. Returns the packing block.
        """
        numbers = integer(read_buffer_index, "read_buffer_index"), integer(position, "position")
        return self._commit_block(*levels.pack_bits(self._block(block), *numbers, dtype, integer(run, "run")))

    @primitive
    def blockize(self, target: LoopRV | BlockRef | Sequence[BlockRef], preserve_unit_iters: bool = True) -> BlockRV:
        """Make a block of a loop and all that it holds, or of blocks that follow each other, and return it."""
        if isinstance(target, LoopRV):
            root, outer = tiles.blockize(self._loop(target), bool(preserve_unit_iters))
        elif target == []:
            raise ScheduleError("blockize: give a loop, or at least one block")
        else:
            blocks: list[Any] = target if isinstance(target, list) else [target]
            root, outer = tiles.group([self._block(block) for block in blocks])
        self._commit_nested(root)
        return BlockRV(key_of(outer))

    @primitive
    def tensorize(
        self,
        block_or_loop: BlockRef | LoopRV,
        tensor_intrin: str,
        preserve_unit_iters: bool = True,
        *,
        definition: Mapping[str, Any] | None = None,
    ) -> None:
        """Replace what an intrinsic describes by its implementation. The trace holds a user's, as `definition`."""
        intrinsic = registered(tensor_intrin) if definition is None else from_definition(tensor_intrin, definition)
        self._commit_nested(tiles.tensorize(self.cursor(block_or_loop), intrinsic, bool(preserve_unit_iters)))
        if tensor_intrin not in INSTRUCTIONS:
            self._amendments = {"definition": definition_of(intrinsic)}

    # Annotations

    @primitive
    def annotate(self, block_or_loop: BlockRef | LoopRV, ann_key: str, ann_val: Any) -> None:
        value = map_leaves(drawn, ann_val)
        self._commit(marks.annotate(self.cursor(block_or_loop), str(ann_key), value))

    @primitive
    def unannotate(self, block_or_loop: BlockRef | LoopRV, ann_key: str) -> None:
        self._commit(marks.unannotate(self.cursor(block_or_loop), ann_key))

    @primitive
    def enter_postproc(self) -> None:
        """Mark where a sketch ends in the trace, and post-processing begins."""


def _factors(factors: Sequence[int | ExprRV | None]) -> list[int | None]:
    if not isinstance(factors, list):
        raise ScheduleError(f"factors must be a list, such as [None, 8], not {factors!r}")
    return [None if factor is None else integer(factor, "a factor") for factor in factors]


def _rows(rows: Sequence[Sequence[int | ExprRV]], what: str) -> list[list[int]]:
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise ScheduleError(f"pack_operands: bad {what}; write, say, groups=[[0, 1], [2], [3]], multiples=[16, 16, 4]")
    return [[integer(number, f"each number in {what}") for number in row] for row in rows]


def _restore(stored: Mapping[str, tuple[PrimFunc, Any]], working_on: str) -> Schedule:
    """The entry point that a pickled schedule names."""
    sch = Schedule({name: func for name, (func, _) in stored.items()})
    for name, (_, trace) in stored.items():
        sch.work_on(name)
        Trace.from_json(trace).apply_to_schedule(sch)
    sch.work_on(working_on)
    return sch


def replayed(func: PrimFunc, trace: Trace) -> Schedule:
    trace.apply_to_schedule(sch := Schedule(func, seed=0))
    return sch
