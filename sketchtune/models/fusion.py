"""Operator fusion: grouping formulas into kernels, by their access patterns and never by their operators' names.

Only the last formula of a group is seen from outside it, so the groups can run in the order of their last formulas. An
anchor is a reduction with data reuse, such as a matrix product or a sliding window. There are three kinds of group:

    an anchor, with a prologue that prepares its operand and an epilogue on its result       convolution, dense, pool
    reductions along rows, with the element-wise work around them                            softmax, norms
    such row reductions between two products of activations                                  attention

On a GPU only attention on half floats can be one launch. Any other is left in its three groups, each tuned on its own.
"""

from collections.abc import Hashable
from dataclasses import replace

from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import Index
from sketchtune.models.call_sizes import with_merged_dimensions, with_own_sizes
from sketchtune.models.formulas import Call, Formula, Program, Step, as_call, name_of, nests_of, nodes_of, pattern_of
from sketchtune.target import Target

MAX_REDUCTIONS = 4  # in a group: sketches multiply with each, and the design space keeps all of this many


def fuse(program: Program, target: Target) -> Program:
    """Replace the formulas by one call for each group."""
    on_gpu = target.kind == "cuda"
    groups = _Groups(program, on_gpu)
    made: dict[Hashable, tuple[Call, list[Buffer]]] = {}  # the first call of each pattern, with its group's buffers
    steps: list[Step] = []
    for step in program.steps:
        if not isinstance(step, Formula):
            steps.append(with_own_sizes(step, {}) if isinstance(step, Call) else step)
        elif (group := groups.of[step])[-1] is step:
            pattern, buffers = pattern_of(group, program.constants)
            if pattern not in made:
                made[pattern] = _as_call(group, program, on_gpu), buffers
            call, first = made[pattern]
            inputs = tuple(buffers[first.index(buffer)] for buffer in call.inputs)
            steps.append(replace(call, inputs=inputs, outputs=step.outputs, nodes=nodes_of(group)))
    return replace(program, steps=steps)


def _as_call(group: list[Formula], program: Program, on_gpu: bool) -> Call:
    formulas, buffers, products = with_merged_dimensions(group, fixed_too=on_gpu)
    constants = [new for new, old in buffers.items() if old in program.constants]
    call = as_call(name_of(group), nests_of(formulas), formulas[-1].output, nodes_of(group), constants)
    return with_own_sizes(replace(call, inputs=tuple(buffers[buffer] for buffer in call.inputs)), products)


def _has_reuse(formula: Formula) -> bool:
    """Whether different elements of a reduction's result read the same data, as in a product or a window."""
    for load in formula.loads:
        indices = [index.vars for index in load.indices if not index.vars.isdisjoint(formula.reduce_axes)]
        slides = any(not used.isdisjoint(formula.axes) for used in indices)
        if slides or (indices and not ops.variables(load).issuperset(formula.axes)):
            return True
    return False


def _summed_indices(formulas: list[Formula]) -> set[Buffer]:
    """The indices that come from a sum of integers, as a length does from a mask.

    Random terms add up to no valid index, so no kernel that both sums and indexes could be checked.
    """
    summed, found = set[Buffer](), set[Buffer]()
    for formula in formulas:
        if not summed.isdisjoint(formula.inputs):
            indices = (part for part in ops.subexpressions(formula.value) if isinstance(part, Index))
            found |= summed.intersection(ops.loaded(*indices))
        operator, term = formula.reducer or (None, None)
        is_sum = operator == "add" and isinstance(term, Load)
        if formula.output.dtype in dtypes.INTEGERS and (is_sum or not summed.isdisjoint(formula.inputs)):
            summed.add(formula.output)
    return found


class _Groups:
    def __init__(self, program: Program, on_gpu: bool) -> None:
        self._program, self._on_gpu = program, on_gpu
        formulas = [step for step in program.steps if isinstance(step, Formula)]
        self._position = {formula: position for position, formula in enumerate(formulas)}
        self._apart = program.exposed | _summed_indices(formulas)
        self._anchors = set(filter(_has_reuse, formulas))
        self.of: dict[Step, list[Formula]] = {formula: [formula] for formula in formulas}
        for fits in (self._is_epilogue, self._is_row_work, self._is_prologue):
            for formula in reversed(formulas):
                if (reading := self._sole_reader(formula)) and fits(self.of[formula], reading):
                    self._join(self.of[formula], reading)
        for formula in formulas:
            second = (rows := self._sole_reader(formula)) and self._sole_reader(rows[-1])
            if rows and second and self._is_attention(self.of[formula], rows, second):
                self._join(self.of[formula], rows, second)

    def _sole_reader(self, formula: Formula) -> list[Formula] | None:
        """Return the group that holds all the readers of a formula, if there is one and the formula ends its own."""
        if self.of[formula][-1] is not formula or formula.output in self._apart:
            return None
        first, *others = (self.of[reader] for reader in self._program.readers[formula.output])
        return first if all(other is first for other in others) else None

    def _join(self, *groups: list[Formula]) -> None:
        joined = sorted((formula for group in groups for formula in group), key=self._position.__getitem__)
        self.of |= dict.fromkeys(joined, joined)

    def _is_epilogue(self, own: list[Formula], reading: list[Formula]) -> bool:
        return own[0] in self._anchors and len(reading) == 1 and reading[0].reads_one_to_one(own[-1].output)

    def _is_row_work(self, own: list[Formula], reading: list[Formula]) -> bool:
        return self._anchors.isdisjoint(own + reading) and _reductions(own + reading) <= MAX_REDUCTIONS

    def _is_prologue(self, own: list[Formula], reading: list[Formula]) -> bool:
        return not _reductions(own) and self._anchors.issuperset(self._program.readers[own[-1].output])

    def _is_attention(self, first: list[Formula], rows: list[Formula], second: list[Formula]) -> bool:
        """Whether row reductions lie between two products of activations. One with weights is better tiled alone."""
        if [len(self._anchors.intersection(group)) for group in (first, rows, second)] != [1, 0, 1]:
            return False
        operands = [[load.buffer for load in f.loads] for f in self._anchors.intersection(first + second)]
        are_products = all(len(pair) > 1 and self._program.constants.keys().isdisjoint(pair) for pair in operands)
        if self._on_gpu and not any(buffer.dtype in dtypes.HALVES for each in first for buffer in each.inputs):
            return False
        are_rows = 0 < _reductions(rows) <= MAX_REDUCTIONS - 2
        return are_products and are_rows and self._anchors.issuperset(self._program.readers[rows[-1].output])


def _reductions(group: list[Formula]) -> int:
    return sum(bool(formula.reduce_axes) for formula in group)
