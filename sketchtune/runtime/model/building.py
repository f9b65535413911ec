"""Between a model's parts and the compiler: what is kept of a kernel, and building it again from that."""

import re
from collections.abc import Sequence
from dataclasses import replace

from sketchtune.builder import Compiled, CpuCompiled, compile_func
from sketchtune.builder.cached import code_of, program_key
from sketchtune.cache import cached
from sketchtune.errors import Error
from sketchtune.forks import no_fork
from sketchtune.ir.annotations import INSTRUCTION, REQUIRES
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, For, Stmt
from sketchtune.language.func import parse
from sketchtune.runtime.model.host import HostSequence
from sketchtune.runtime.model.plan import Code, Parts, Recipe
from sketchtune.runtime.model.sequence import KernelSequence
from sketchtune.schedule.schedule import replayed
from sketchtune.schedule.trace import Trace
from sketchtune.target import Target


def sequence_of(parts: Parts, kernels: Sequence[Compiled]) -> KernelSequence:
    """Load a model's kernels, on the CPU or on the current device."""
    if parts.target["kind"] == "cuda":
        with no_fork():
            from sketchtune.runtime.cuda.sequence import DeviceSequence

        return DeviceSequence(parts, kernels)
    counts = {step.kernel: len(step.names) for step in parts.plan.steps}
    return HostSequence(parts, [_code(kernel, counts[n]) for n, kernel in enumerate(kernels)])


def built_again(parts: Parts) -> list[Compiled]:
    """Build a model's kernels from their traces, for `parts.target`. A trace alone decides how weights are packed."""
    target = Target.from_json(parts.target)
    kernels = [_built(recipe, target) for recipe in parts.recipes]
    for step in parts.plan.steps:
        kernel, saved = kernels[step.kernel], 0 if step.packed is None else parts.weights[step.packed].size
        kept = {at for at, place in enumerate(step.arguments) if place}
        if isinstance(kernel, CpuCompiled) and not (kernel.packed_bytes == saved and kernel.run_reads <= kept):
            raise Error(f"the weights of {step.layer.workload} do not fit its schedule; compile the model again")
    return kernels


def _code(kernel: Compiled, parameters: int) -> Code:
    assert isinstance(kernel, CpuCompiled)
    marks = [f"\0{position}\0" for position in range(parameters)]
    messages = (re.split("\0(\\d+)\0", str(check.error(marks))) for check in kernel.checks)
    errors = [[int(part) if n % 2 else part for n, part in enumerate(parts)] for parts in messages]
    return Code(kernel.object_code, kernel.scratch_bytes, errors)


def _built(recipe: Recipe, target: Target) -> Compiled:
    func, trace = parse(recipe.script), Trace.from_json(recipe.trace)
    try:
        return code_of(func, trace, target)
    except Error:
        if target.kind != "cpu":
            raise

    def build() -> Compiled:
        scheduled = replayed(func, trace).func
        root = replace(scheduled.root, body=_WithoutMissingInstructions(target).body(scheduled.root.body))
        return compile_func(replace(scheduled, root=root), target)

    return cached(program_key(func, target, "code without missing instructions", recipe.trace), build)


class _WithoutMissingInstructions(Rewrite):
    """Leave a tensor intrinsic that the target lacks as the loops that describe it."""

    def __init__(self, target: Target, is_missing: bool = False) -> None:
        super().__init__()
        self._target, self._is_missing = target, is_missing

    def stmt(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Block(definition=old):
                needed = old.attrs.get(REQUIRES, [])
                is_missing = not self._target.features.issuperset(needed if isinstance(needed, list) else [needed])
                body = _WithoutMissingInstructions(self._target, is_missing or self._is_missing).body(old.body)
                attrs = {key: value for key, value in old.attrs.items() if not (is_missing and key == REQUIRES)}
                return replace(stmt, definition=replace(old, body=body, attrs=attrs))
            case For() if self._is_missing:
                stmt = replace(stmt, attrs={key: value for key, value in stmt.attrs.items() if key != INSTRUCTION})
        return super().stmt(stmt)
