"""The state of a schedule, and how a call of a primitive becomes an instruction of its trace."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, wraps
from numbers import Integral
from random import Random
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from sketchtune.errors import Error, ScheduleError
from sketchtune.ir.expr import Const
from sketchtune.ir.index import Index, Var
from sketchtune.ir.sizes import has_ranges, is_symbolic
from sketchtune.ir.stmt import Block, definitions
from sketchtune.ir.trips import has_unbounded_loop, static_trips
from sketchtune.language.func import PrimFunc
from sketchtune.language.value import Value
from sketchtune.schedule.index_map import Computed, IndexMap
from sketchtune.schedule.padding import padded
from sketchtune.schedule.primitives.conditions import as_guards
from sketchtune.schedule.primitives.cursor import Cursor, Refusal, find
from sketchtune.schedule.primitives.marks import check_marks
from sketchtune.schedule.primitives.nested import with_own_axes
from sketchtune.schedule.sampling import Choices, Decider
from sketchtune.schedule.symbolic import with_guards, without_guards
from sketchtune.schedule.trace import RV, BlockRV, ExprRV, Instruction, LoopRV, Trace, map_leaves

F = TypeVar("F", bound=Callable[..., Any])

# A primitive that makes a nest so many times longer has parted a loop from its trip count. Recomputing costs less.
LOST_COUNT = 1 << 16


class _Primitive(NamedTuple):
    method: Callable[..., Any]
    required: set[str]
    allowed: set[str]


_PRIMITIVES: dict[str, _Primitive] = {}
_BLOCK_PARAMETERS: tuple[str, ...] = ("block", "block_or_loop", "consumer_blocks", "producer", "target")
_BLOCK_PARAMETERS += ("scope_block", "reduction_block", "epilogue_block")


def primitive(method: F) -> F:
    """Make a method of `Schedule` a primitive: recorded in the trace, replayable, and without effect if refused."""
    signature = inspect.signature(method)
    parameters = list(signature.parameters.values())[1:]
    required = {p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_POSITIONAL}
    _PRIMITIVES[method.__name__] = _Primitive(method, required, {p.name for p in parameters})

    @wraps(method)
    def call(self: Traced, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(self, *args, **kwargs).arguments
        del given["self"]
        decision = given.pop("decision", None)
        self._turn_to(given.get("func_name"))
        with self.atomically():
            plain = {name: self._plain(name, value) for name, value in given.items()}
            result = self.run(method.__name__, plain, decision).result
        return list(result) if isinstance(result, list) else result  # the caller may change its list, not the trace's

    return cast(F, call)


class Traced:
    def __init__(self, func: object, seed: int | None) -> None:
        if not isinstance(func, PrimFunc):
            raise Error(f"expected a PrimFunc, not {type(func).__name__}; make one with te.create_prim_func or parse")
        self.original: PrimFunc = func
        self.decider = Decider(Random(checked_seed(seed)))
        self._is_symbolic = is_symbolic(func)
        self._start = padded(func) if has_ranges(func) and not self._is_symbolic else func
        self._root = Block(self._start.root)
        self._func: PrimFunc | None = self._start
        self._instructions: list[Instruction] = []
        self._results: set[RV] = set()
        # Traces name a block by its place here: the program's own in program order, then the rest as they were made.
        self._blocks = tuple(each.identity for each in definitions((self._root,)))
        self._amendments: dict[str, Any] = {}
        self._site: tuple[Any, Choices | None] = None, None

    def _turn_to(self, func_name: str | None) -> None:
        """Make ready for a primitive that names a function of a module."""

    def seed(self, seed: int | None) -> None:
        """Start the random decisions afresh: from this seed, or, with None or -1, from none."""
        self.decider = Decider(Random(None if seed == -1 else checked_seed(seed)))

    def fork_seed(self) -> int:
        """Draw a seed for another schedule."""
        return self.decider.rng.getrandbits(64)

    @property
    def func(self) -> PrimFunc:
        """The program as it is scheduled now."""
        if self._func is None:
            self._func = replace(self._start, root=self._root.definition, scheduled_from=self.original.original)
        return self._func

    @property
    def trace(self) -> Trace:
        return Trace(tuple(self._instructions))

    def copy(self) -> Self:
        """An independent schedule in the same state. Loops and blocks found so far serve in both."""
        other = copy.copy(self)
        other._instructions, other._results = list(self._instructions), set(self._results)
        other.decider = Decider(Random(self.fork_seed()))
        return other

    def __copy__(self) -> Self:
        vars(other := object.__new__(type(self))).update(vars(self))  # The default would go through a pickle's replay.
        return other

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """Undo all the primitives in a `with` block if it ends in an exception."""
        saved, count = (self._root, self._func, self._blocks), len(self._instructions)
        try:
            yield
        except BaseException:
            self._root, self._func, self._blocks = saved
            self._results.difference_update(*(instruction.outputs for instruction in self._instructions[count:]))
            del self._instructions[count:]
            raise

    def run(self, name: str, args: Mapping[str, Any], decision: Any) -> Instruction:
        """Run a primitive by name, as a replay does."""
        keywords = dict(args) if decision is None else {**args, "decision": decision}
        if name not in _PRIMITIVES or not _PRIMITIVES[name].required <= keywords.keys() <= _PRIMITIVES[name].allowed:
            raise ScheduleError(f"there is no primitive {name}({', '.join(args)}); a newer sketchtune may have it")
        self._amendments, self._site = {}, (None, None)
        method = partial(_PRIMITIVES[name].method, self, *keywords.pop("loops", ()), **keywords)
        apply, before = partial(self._with_own_axes_if_refused, method), self._root
        try:
            result = self._on_guarded_form(apply) if self._is_symbolic else apply()
        except Refusal as refusal:
            refusal.primitive, refusal.func = name, self.func
            raise
        if has_unbounded_loop(self.original.root) and static_trips(self._root) > LOST_COUNT * static_trips(before):
            raise ScheduleError(
                "a loop that has no bound would lose the condition that ends it; keep that around all of its body"
            )
        instruction = Instruction(name, {**args, **self._amendments}, result, *self._site)
        self._instructions.append(instruction)
        self._results.update(instruction.outputs)
        return instruction

    def _with_own_axes_if_refused(self, apply: Callable[[], Any]) -> Any:
        """Apply a primitive. If it is refused, try again once the stages inside other blocks have all their axes."""
        root, func, blocks = self._root, self._func, self._blocks
        try:
            return apply()
        except ScheduleError:  # A stored index map may be one for all the axes.
            if (closed := with_own_axes(root)) is root:
                raise
            self._root, self._func, self._blocks = closed, None, blocks
            with suppress(ScheduleError):
                return apply()
            self._root, self._func, self._blocks = root, func, blocks
            raise

    def _on_guarded_form(self, apply: Callable[[], Any]) -> Any:
        """Apply a primitive to a program with symbolic sizes; `symbolic` says how."""
        before = self._root, self._func
        self._root, self._func = (start := with_guards(self._root)), None
        try:
            result = apply()
            if self._root is not start:
                made = [rv.value for rv in (result if isinstance(result, list) else [result]) if isinstance(rv, LoopRV)]
                before = without_guards(self._root, before[0], made), None
            return result
        finally:
            self._root, self._func = before

    def cursor(self, rv: BlockRV | LoopRV | str, expected: type[RV] = RV) -> Cursor:
        """Return a cursor to a loop or block in the current program."""
        if isinstance(rv, str):
            return self._named(rv)
        if not isinstance(rv, expected) or isinstance(rv, ExprRV):
            what = {LoopRV: "a loop from get_loops", BlockRV: "a block or its name"}.get(expected, "a loop or a block")
            raise ScheduleError(f"expected {what}, not {rv!r}")
        if found := find(self._root, rv.value):
            return found
        what = f"loop {rv.value.name}" if isinstance(rv.value, Var) else "this block or location"
        raise ScheduleError(f"{what} is not in the program any more; use what the primitive that replaced it returned")

    def has(self, rv: BlockRV | LoopRV) -> bool:
        """Whether a loop or block is still in the program."""
        return find(self._root, rv.value) is not None

    def _loop(self, rv: LoopRV) -> Cursor:
        if isinstance(rv, str):
            raise ScheduleError(f"expected a loop from get_loops, not {rv!r}")
        return self.cursor(rv, LoopRV)

    def _block(self, rv: BlockRV | str) -> Cursor:
        return self.cursor(rv, BlockRV)

    def _guarded(self, block: BlockRV | str) -> Cursor:
        """Find a block, once the conditions around it have become its guard."""
        self._commit(as_guards(self._block(block)))
        return self._block(block)

    def _named(self, name: str) -> Cursor:
        blocks = definitions((self._root,))
        named = [block for block in blocks if block.name == name]
        if len(named) != 1:
            names = ", ".join(dict.fromkeys(block.name for block in blocks))
            raise ScheduleError(
                f"{len(named)} blocks are named {name!r}; "
                + ("reach one with get_child_blocks" if named else f"the blocks are {names}")
            )
        return self.cursor(BlockRV(named[0].identity))

    def _plain(self, parameter: str, value: Any) -> Any:
        """Convert an argument to what a trace holds: lists, Python numbers, and handles in place of blocks' names."""

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, RV) and leaf not in self._results:
                raise ScheduleError(f"`{parameter}` comes from another schedule; find it again in this one")
            if isinstance(leaf, str) and parameter in _BLOCK_PARAMETERS:
                return self.run("get_block", {"name": leaf}, None).result
            if isinstance(leaf, Value) and not isinstance(leaf, RV):
                return leaf.expr.value if isinstance(leaf.expr, Const) else convert(_computed(leaf))
            if isinstance(leaf, IndexMap):
                map_leaves(convert, [var.handle for var in leaf.sampled])
            return leaf.item() if isinstance(leaf, np.generic) else leaf

        if isinstance(value, np.ndarray):
            value = value.tolist()
        return map_leaves(convert, list(value) if isinstance(value, range) else value)

    def _index_map(self, index_map: Callable[..., Any], rank: int) -> IndexMap:
        """Turn a function into a map of `rank` indices. The trace keeps the sampled numbers in it as such."""
        if not isinstance(index_map, IndexMap):
            index_map = self._amendments["index_map"] = self._plain("index_map", IndexMap.of(index_map, rank))
        if len(index_map.params) != rank:
            raise ScheduleError(f"the index map must take {rank} indices, and takes {len(index_map.params)}")
        return _at_draws(index_map)

    def _decide(self, choices: Choices, given: Any) -> Any:
        self._site = self.decider.decide(choices, given), choices
        return self._site[0]

    def _commit(self, root: Block, moves: bool = False) -> None:
        """Adopt a primitive's result. If it `moves` accesses, check that concurrent loops gain no dependence."""
        if root is self._root:
            return
        if moves:
            check_marks(self._root, root)
        self._root, self._func = root, None

    def _commit_block(self, root: Block, new: Block) -> BlockRV:
        self._commit(root, moves=True)
        self._blocks += (new.definition.identity,)
        return BlockRV(new.definition.identity)

    def _commit_nested(self, root: Block) -> None:
        """Adopt a result that may have any number of new blocks, and give each its position for traces."""
        self._commit(root, moves=True)
        self._blocks = tuple(dict.fromkeys((*self._blocks, *(each.identity for each in definitions((root,))))))


def checked_seed(seed: object) -> int | None:
    if not isinstance(seed, Integral | None):
        raise Error(f"seed must be a whole number or None, not {seed!r}")
    return None if seed is None else int(seed)


def drawn(value: Any) -> Any:
    """The value now of a sampled number, or of arithmetic on some. Anything else is returned as it is."""
    if isinstance(value, ExprRV):
        return value.value
    value = _computed(value) if isinstance(value, Value) else value
    return _at_draws(value).indices[0].const if isinstance(value, Computed) else value


def _computed(value: Value) -> Computed:
    if computed := Computed.of_value(value):
        return computed
    raise ScheduleError(f"{value!r} is no whole number; compute on sampled ones with +, -, *, //, %, T.min and T.max")


def _at_draws(index_map: IndexMap) -> IndexMap:
    return index_map.with_numbers(lambda handle: Index(integer(handle, "a sampled value in an expression")))


def integer(value: int | Value, what: str) -> int:
    number = value if type(value) is int else drawn(value)
    if not isinstance(number, Integral) or isinstance(number, bool):
        raise ScheduleError(f"{what} must be an integer, not {number!r}")
    return int(number)
