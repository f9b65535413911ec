"""The two kinds of stage: `compute` makes one from a formula, and `extern_primfunc` from a whole function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sketchtune.analysis.access import own_accesses
from sketchtune.errors import Error
from sketchtune.ir import limits, ops, polynomials
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Symbolic, Var
from sketchtune.ir.resize import resized
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import is_size, size_of, size_variables
from sketchtune.ir.stmt import Axis, Block, Body, Definition, For, Store
from sketchtune.ir.tensor_type import TensorType
from sketchtune.language import functions
from sketchtune.language.attrs import attributes
from sketchtune.language.empty import settle_empty_reduction
from sketchtune.language.func import PrimFunc
from sketchtune.language.te.reducers import Reduction
from sketchtune.language.te.tensor import Stage, Tensor, TensorBuffer, checked_name, to_size
from sketchtune.language.value import Value, as_tuple, describe, operand, shape_of


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose element at `i, j, ...` is `fcompute(i, j, ...)`; a tuple of tensors if that gives several."""
    name, shape = checked_name(name), shape_of(shape, to_size)
    spatial = [Var(*pair) for pair in zip(_axis_names(fcompute, len(shape), name, varargs_names), shape)]
    items = as_tuple(fcompute(*(Value(var.index) for var in spatial)))
    if len(items) != 1 and (not items or any(isinstance(item, Reduction) for item in items)):
        raise Error(f"{name} must give values, or one reduction; reduce several values at once with te.comm_reducer")
    reduction = items[0] if isinstance(items[0], Reduction) else None
    values = reduction.inits if reduction is not None else [functions.const(item) for item in items]

    attrs = dict(attrs or {})
    stage = Stage(layout_free=tuple(tensor.buffer for tensor in attrs.pop("layout_free_placeholders", ())))
    names = [name] if len(values) == 1 else [f"{name}_v{position}" for position in range(len(values))]
    if hidden := reduction.hidden if reduction is not None else 0:
        names[0] = name
    if rounded_to := reduction.rounded_to if reduction is not None else None:
        names = [f"{name}_sum"]
    stage.outputs = tuple(TensorBuffer(each, shape, value.dtype, stage=stage) for each, value in zip(names, values))
    at = tuple(var.index for var in spatial)
    stores = tuple(Store(buffer, at, value.expr) for buffer, value in zip(stage.outputs, values))
    exprs = [store.value for store in stores]
    reduced: Sequence[Var] = ()
    if reduction is not None:
        reduced = reduction.axes
        _require_bound(exprs, spatial, name)
        updates = [new.expr for new in reduction.update(tuple(Value(Load(buffer, at)) for buffer in stage.outputs))]
        exprs += updates
        body, temporaries = _simultaneous(dict(zip(stage.outputs, updates)), at)
        definitions = [Definition(name, (), body, stores, temporaries, attrs=attributes(attrs))]
    else:
        definitions = [Definition(store.buffer.name, (), (store,), attrs=attributes(attrs)) for store in stores]
    _require_bound(exprs, [*spatial, *reduced], name)
    stage.inputs = tuple(buffer for buffer in ops.loaded(*exprs) if buffer not in stage.outputs)
    stage.body = tuple(stmt for definition in definitions for stmt in in_loops(definition, spatial, reduced))
    if rounded_to:
        stage.allocs, stage.outputs = stage.outputs, (TensorBuffer(name, shape, rounded_to, stage=stage),)
        rounding = Store(stage.outputs[0], at, ops.cast(Load(stage.allocs[0], at), rounded_to))
        stage.body += in_loops(Definition(f"{name}_rounded", (), (rounding,)), spatial, ())
    if hidden:
        stage.outputs, stage.allocs = stage.outputs[:-hidden], stage.outputs[-hidden:]
    return _tensors(stage.outputs)


def _tensors(buffers: Sequence[Buffer]) -> Any:
    return Tensor(buffers[0]) if len(buffers) == 1 else tuple(map(Tensor, buffers))


def _axis_names(fcompute: Callable[..., Any], rank: int, name: str, varargs: Sequence[str] | None) -> list[str]:
    if not callable(fcompute):
        raise Error(f"the formula of {name} must be a function of its indices, not {describe(fcompute)}")
    params = inspect.signature(fcompute).parameters.values()
    positional = [p for p in params if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [p.name for p in positional][:rank]
    if any(p.kind is p.VAR_POSITIONAL for p in params):
        names += varargs or [f"i{position}" for position in range(rank - len(names))]
    if len(names) != rank or any(p.default is p.empty for p in positional[rank:]):
        raise Error(f"{name} has {rank} dimensions, but its formula takes {len(positional)} indices")
    return names


def _require_bound(exprs: Sequence[Expr], bound: Sequence[Var], name: str) -> None:
    for var in frozenset().union(*map(ops.variables, exprs)) - {MEMORY, *bound}:
        if not is_size(var):
            raise Error(f"{name} uses the axis {var.name} outside a reduction over it; list it in axis=")


def _simultaneous(updates: dict[Buffer, Expr], at: tuple[Index, ...]) -> tuple[Body, tuple[Buffer, ...]]:
    """Order a reducer's updates so that each reads the old values. Return the stores, and temporaries for any cycle."""
    stores, last, temporaries = [], [], []
    while updates:
        free = (b for b in updates if b not in ops.loaded(*(new for other, new in updates.items() if other is not b)))
        if buffer := next(free, None):
            stores.append(Store(buffer, at, updates.pop(buffer)))
        else:
            buffer, value = updates.popitem()
            temporaries.append(Buffer(f"next_{buffer.name}", (), buffer.dtype, "local"))
            stores.append(Store(temporaries[-1], (), value))
            last.append(Store(buffer, at, Load(temporaries[-1], ())))
    return (*stores, *last), tuple(temporaries)


def in_loops(formula: Definition, spatial: Sequence[Var], reduced: Sequence[Var]) -> Body:
    """Make a block of `formula` with an axis for each of these variables, inside a loop for each."""
    variables = [*spatial, *reduced]
    limits.require(len(variables), limits.NESTING - 1, f"the number of axes of {formula.name}", "merge some")
    loops = [Var(var.name, var.extent) for var in variables]
    axes = [Axis(Var(f"v_{var.name}", var.extent), var in reduced) for var in variables]
    definition = Rewrite({var: axis.var.index for var, axis in zip(variables, axes)}).definition(formula)
    if not variables:  # as in TVM, a block is never without axes unless it is opaque
        return (Block(replace(definition, axes=(Axis(Var("vi", 1)),)), (ZERO,)),)
    body: Body = (Block(replace(definition, axes=tuple(axes)), tuple(loop.index for loop in loops)),)
    for loop in reversed(loops):
        body = settle_empty_reduction(For(loop, body))
    return body


def extern_primfunc(input_tensors: Sequence[Any], primfunc: PrimFunc, name: str | None = None) -> Any:
    """Make a function a stage, and return the tensors that it writes.

    `input_tensors` match the parameters that it reads, in order. One that it also writes is updated in place; but
    where it reads all that it writes, the last of those is its output and takes no input.
    """
    if not isinstance(primfunc, PrimFunc):
        raise Error(f"extern_primfunc takes a list of tensors and a PrimFunc, not {describe(primfunc)}")
    given = list(input_tensors)
    written = [position for position, param in enumerate(primfunc.params) if param.role != "input"]
    if not written:
        raise Error(f"{primfunc.name} writes none of its parameters, so it has no output to return")
    count, readings = len(primfunc.buffers), _possible_outputs(primfunc, written)
    outputs = next((each for each in readings if len(each) + len(given) == count), readings[0])
    inputs = [position for position in range(count) if position not in outputs]
    if len(given) != len(inputs):
        expected = ", ".join(primfunc.buffers[position].name for position in inputs)
        raise Error(f"{primfunc.name} takes {len(inputs)} inputs ({expected}), but {len(given)} were given")

    func = _own_copy(primfunc, dict(zip(inputs, given)))
    buffers: dict[Buffer, Buffer] = {}
    scalars: dict[Buffer, Expr] = {}
    for position, tensor in zip(inputs, given):
        if (param := func.buffers[position]).scalar:
            scalars[param] = ops.cast(operand(tensor), param.dtype)
        else:
            buffers[param] = _matching(tensor, param, func.name)
    stage = Stage(inputs=(*buffers.values(), *ops.loaded(*scalars.values())), allocs=func.root.allocs)
    stage.updated = tuple(buffers[func.buffers[position]] for position in written if position in inputs)
    for param in (func.buffers[position] for position in outputs):
        buffers[param] = TensorBuffer(checked_name(name or param.name), param.shape, param.dtype, stage=stage)
    stage.outputs = tuple(buffers[func.buffers[position]] for position in outputs)
    root = Rewrite(buffers=buffers, on_load=lambda load: scalars.get(load.buffer, load)).definition(func.root)
    stage.body = (Block(replace(root, name=func.name, allocs=())),) if root.views or root.declared else root.body
    return _tensors(stage.outputs)


def _possible_outputs(func: PrimFunc, written: list[int]) -> list[list[int]]:
    """List the possible sets of outputs. A parameter that is read only after it is written may be an input too."""
    found = own_accesses(func.root)
    read = {access.buffer for access in found if not access.write}
    reduced = {access.buffer for access in found if access.only_at_zero and access.write}
    needed = {buffer for buffer, param in zip(func.buffers, func.params) if param.role != "output"}
    return [
        [position for position in written if func.buffers[position] not in inputs] or written[-1:]
        for inputs in (needed | (read - reduced), needed, read)
    ]


def _own_copy(func: PrimFunc, given: Mapping[int, Any]) -> PrimFunc:
    """Specialise `func` to the given tensors' sizes. The copy has new variables, since a graph may use `func` twice."""
    sizes: dict[str, Index] = {}
    for position, tensor in given.items():
        for declared, actual in zip(
            func.buffers[position].shape, tensor.buffer.shape if isinstance(tensor, Tensor) else ()
        ):
            if isinstance(var := size_of(declared).atom, Var) and actual < Symbolic.BOUND:
                sizes[var.name] = size_of(actual)
    spans = {name: polynomials.values_of(size) if size.terms else size.const for name, size in sizes.items()}
    copy = func.specialize(None, **spans)
    if left := [size for size in size_variables(copy) if size.name not in sizes]:
        raise Error(f"the inputs do not fix size {left[0].name} of {func.name}; call specialize on it first")
    ranged: dict[Var, Index] = {size: sizes[size.name] for size in size_variables(copy)}
    return resized(copy, ranged) if ranged else copy


def _matching(tensor: object, param: Buffer, owner: str) -> Buffer:
    wanted = TensorType(param.shape, param.dtype)
    if not isinstance(tensor, Tensor) or TensorType(tensor.buffer.shape, tensor.dtype) != wanted:
        found = f"{tensor.name}, {tensor.dtype} {tensor.shape}" if isinstance(tensor, Tensor) else describe(tensor)
        raise Error(f"parameter {param.name} of {owner} is {param.dtype} {param.shape}, but it is given {found}")
    return tensor.buffer
