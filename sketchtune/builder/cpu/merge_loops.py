"""Fuse a short innermost loop with the loop around it, where the two together walk memory contiguously.

    for w in range(230):                                             for f in range(690):
        for c in range(3):                                      ->       P[f] = A[f - 9] if f >= 9 else 0
            P[w * 3 + c] = A[w * 3 + c - 9] if w >= 3 else 0

The merged loop fills whole vectors, which the short one could not.
"""

from sketchtune.builder.cpu.size import lanes
from sketchtune.builder.cpu.vectorize import CHUNK_VECTORS, is_dense
from sketchtune.builder.tree import Restate, loop_pass
from sketchtune.ir.annotations import INSTRUCTION
from sketchtune.ir.edits import branch, guarded
from sketchtune.ir.index import Digit, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Body, For
from sketchtune.target import Target


@loop_pass
def merge_loops(outer: For, target: Target) -> Body:
    conditions, body = guarded(outer.body)
    match body:
        case (For(kind="serial" | "unroll" | "vectorized") as inner,) if outer.kind in ("serial", "unroll"):
            width, extent = lanes(inner, target), outer.extent * inner.extent
            if INSTRUCTION in inner.attrs:  # an instruction has a fixed number of lanes
                return (outer,)
            if inner.extent % width and inner.extent < CHUNK_VECTORS * width and extent > width and is_dense(inner):
                var = Var(inner.var.name, extent)
                digits = Rewrite({outer.var: var.index // inner.extent, inner.var: var.index % inner.extent})
                body = Restate(_without_quotient).body(digits.body(branch(conditions, inner.body)))
                merged = For(var, body, attrs=outer.attrs)
                if is_dense(merged):
                    return (merged,)
    return (outer,)


def _without_quotient(slack: Index) -> Index:
    """Remove a floor division from an inequality, by multiplying it through by the divisor."""
    for atom, sign in slack.terms:
        if isinstance(atom, Digit) and atom.modulus is None and abs(sign) == 1:
            rest = slack - Index(0, ((atom, sign),))
            return atom.source * sign + rest * atom.divisor + (atom.divisor - 1 if sign < 0 else 0)
    return slack
