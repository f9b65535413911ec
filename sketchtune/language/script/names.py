"""The names of `T` that the body of a TVMScript program uses, from every era of TVM."""

import builtins
from collections.abc import Callable
from functools import partial, reduce
from math import prod
from types import SimpleNamespace
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.dtypes import DTYPES
from sketchtune.ir.stmt import LoopKind
from sketchtune.language import functions
from sketchtune.language.functions import *  # noqa: F403
from sketchtune.language.script import forms
from sketchtune.language.script.buffers import flat_element
from sketchtune.language.script.forms import Declaration, Directive, Loops, ScalarType, Span
from sketchtune.language.value import Value, apply, as_tuple, describe, dtype_name, to_index
from sketchtune.language.value import cast as _cast

__all__ = [
    "EQ",
    "GE",
    "GT",
    "LE",
    "LT",
    "NE",
    "Add",
    "And",
    "Assert",
    "Bind",
    "BitwiseAnd",
    "BitwiseNot",
    "BitwiseOr",
    "BitwiseXor",
    "Buffer",
    "BufferLoad",
    "Cast",
    "Div",
    "FloatImm",
    "FloorDiv",
    "FloorMod",
    "IntImm",
    "LShift",
    "LetStmt",
    "Max",
    "Min",
    "Mod",
    "Mul",
    "Not",
    "Or",
    "Ptr",
    "RShift",
    "Range",
    "SizeVar",
    "Sub",
    "Var",
    "alloc_buffer",
    "alloc_local",
    "alloc_scalar",
    "alloc_shared",
    "allocate",
    "allocate_const",
    "assume",
    "at_most",
    "attr",
    "axis",
    "bf16",
    "bind",
    "block",
    "block_attr",
    "boolean",
    "buffer",
    "buffer_decl",
    "buffer_store",
    "call_extern",
    "call_intrin",
    "call_pure_extern",
    "cast",
    "decl_buffer",
    "env_thread",
    "evaluate",
    "f16",
    "f32",
    "f64",
    "func_attr",
    "grid",
    "handle",
    "hint",
    "i8",
    "i16",
    "i32",
    "i64",
    "ignore_loop_partition",
    "in_range",
    "init",
    "launch_thread",
    "let",
    "load",
    "local_scalar",
    "match_buffer",
    "max",
    "meta_var",
    "min",
    "parallel",
    "prefetch",
    "preflattened_buffer",
    "range",
    "reads",
    "realize",
    "reduce_axis",
    "sblock",
    "sblock_alloc_buffer",
    "sblock_attr",
    "serial",
    "static_assert",
    "store",
    "target",
    "thread_binding",
    "tvm_thread_invariant",
    "u8",
    "u16",
    "u32",
    "u64",
    "unroll",
    "var",
    "vectorized",
    "where",
    "writes",
]  # fmt: skip
__all__ += DTYPES
__all__ += functions.__all__


# Functions


def func_attr(attrs: Any) -> Directive:
    return Directive("func_attr", (attrs,))


def _ignored(*_args: Any, **_options: Any) -> None:
    """Accept a call that only TVM's compiler needs. The target, for one, is chosen when a program is built."""


target = preflattened_buffer = assume = hint = realize = prefetch = _ignored


def attr(node: Any, attr_key: Any = None, value: Any = None) -> None:
    """Accept a hint. The attributes that stand for a loop over threads are none."""
    for key in ("thread_extent", "virtual_thread"):
        if key in (node if isinstance(node, dict) else [attr_key]):
            raise Error(f'T.attr with "{key}" is not supported; use T.thread_binding or T.launch_thread')


def Assert(condition: Any, message: Any = "", error_kind: Any = None) -> None:
    """Refuse an assertion that is sure to fail. No other is checked."""
    if _cast(condition, "bool").expr == ops.FALSE:
        raise Error("this assertion never holds")


static_assert = Assert


def _itself(value: Any, type_annotation: Any = None) -> Any:
    return value


Bind = LetStmt = meta_var = ignore_loop_partition = tvm_thread_invariant = _itself


# Types and buffers

Buffer = forms.BufferType()
handle = Ptr = forms.Unmatched
bool, bfloat16, float16, float32, float64 = map(ScalarType, ("bool", "bfloat16", "float16", "float32", "float64"))
int8, int16, int32, int64 = map(ScalarType, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(ScalarType, ("uint8", "uint16", "uint32", "uint64"))
boolean, bf16, f16, f32, f64 = bool, bfloat16, float16, float32, float64
i8, i16, i32, i64, u8, u16, u32, u64 = int8, int16, int32, int64, uint8, uint16, uint32, uint64
let = {kind: kind for kind in map(ScalarType, DTYPES)}  # the annotation `x: T.let[T.int32]`
alloc_buffer = sblock_alloc_buffer = decl_buffer = buffer_decl = buffer = Declaration
alloc_local, alloc_shared = partial(Declaration, scope="local"), partial(Declaration, scope="shared")


def allocate(extents: Any, dtype: Any, scope: Any = "global", condition: Any = True, annotations: Any = None) -> Any:
    return Declaration(prod(as_tuple(extents)), dtype, scope=scope)


def allocate_const(data: Any, dtype: Any, extents: Any, annotations: Any = None) -> forms.Table:
    return forms.Table(data, allocate(extents, dtype))


def local_scalar(dtype: Any = "float32") -> Value:
    """The first value of a variable."""
    return _cast(0, dtype)


alloc_scalar = local_scalar


def Var(name: Any, dtype: Any = "int32") -> Value:
    return var(dtype)


SizeVar = Var


def var(dtype: Any = "int32", name: Any = "") -> Value:
    return ScalarType(dtype_name(dtype))()


def match_buffer(param: Any, shape: Any, *args: Any, **options: Any) -> forms.Match:
    return forms.Match(param, Declaration(shape, *args, **options))


# Loops


def _whole(step: Any) -> Any:
    return index.const if not (index := to_index(step)).terms else step


def _loop(kind: LoopKind) -> Callable[..., Loops]:
    def loop(
        start: Any,
        stop: Any = None,
        step: Any = None,
        *,
        annotations: Any = None,
        dtype: Any = None,
        unroll: Any = None,
    ) -> Loops:
        step = 1 if step is None else _whole(step)
        return Loops((Span(0, start, step) if stop is None else Span(start, stop, step),), kind, None, annotations)

    loop.__qualname__ = f"T.{kind}"
    return loop


serial, parallel, vectorized, unroll = _loop("serial"), _loop("parallel"), _loop("vectorized"), _loop("unroll")
range = serial


def thread_binding(
    start: Any, stop: Any = None, thread: Any = None, *, annotations: Any = None, dtype: Any = None
) -> Loops:
    if thread is None:
        stop, thread = None, stop
    if not isinstance(thread, str):
        raise Error('T.thread_binding needs the name of a thread, as in thread="threadIdx.x"')
    return Loops(serial(start, stop).spans, "thread_binding", thread, annotations)


def env_thread(thread_tag: Any, dtype: Any = None) -> Any:
    return thread_tag


def launch_thread(thread: Any, extent: Any) -> Loops:
    """`plain_syntax` has made a loop of the statement that calls this."""
    return thread_binding(extent, thread=thread)


def grid(*extents: Any, dtype: Any = None) -> Loops:
    return Loops(tuple(map(_span, extents)))


def _span(domain: Any) -> Span:
    if isinstance(domain, Loops) and len(domain.spans) == 1:
        return domain.spans[0]
    if isinstance(domain, tuple | list) and len(domain) == 2:
        return Span(*domain)
    return domain if isinstance(domain, Span) else Span(0, domain)


def Range(start: Any, stop: Any) -> Span:
    return Span(start, stop)


# Blocks


def block(axes: Any = (), name: Any = "", no_realize: Any = False) -> forms.BlockHeader:
    if isinstance(axes, str):
        axes, name = (), axes
    if not isinstance(axes, tuple | list) or not isinstance(name, str):
        raise Error('a block takes its name, as in T.block("C")')
    return forms.BlockHeader(name, tuple(map(_span, axes)))


sblock = block
init = forms.Init


def reduce_axis(start: Any, stop: Any) -> Span:
    return Span(start, stop, reduce=True)


def _spatial(dom: Any, binding: Any, dtype: Any = None) -> forms.BlockAxis:
    return forms.BlockAxis(_span(dom), binding)


def _reduce(dom: Any, binding: Any, dtype: Any = None) -> forms.BlockAxis:
    return forms.BlockAxis(reduce_axis(_span(dom).start, _span(dom).stop), binding)


def _remap(kinds: Any, bindings: Any, dtype: Any = None) -> Any:
    if not isinstance(kinds, str) or set(kinds) - set("SR") or len(kinds) != len(bindings):
        raise Error('T.axis.remap takes one letter, S or R, for each loop, as in T.axis.remap("SR", [i, k])')
    axes = []
    for kind, loop in zip(kinds, bindings):
        if not isinstance(loop, forms.Counter) or loop.step != 1:
            raise Error(f"T.axis.remap takes variables of loops with step 1, not {describe(loop)}; use T.axis.spatial")
        axes.append(forms.BlockAxis(Span(Value(loop.start), loop.stop, reduce=kind == "R"), loop))
    return axes[0] if len(axes) == 1 else axes


# What may run in which order is worked out from the accesses, so a scan or opaque axis needs no kind of its own.
axis = SimpleNamespace(
    spatial=_spatial, S=_spatial, reduce=_reduce, R=_reduce, remap=_remap, scan=_spatial, opaque=_spatial
)


def bind(*args: Any) -> Any:
    """In the oldest dialect, `T.bind(axis, value)`; in the newest, `x = T.bind(value)`."""
    return Directive("bind", args) if len(args) == 2 and not isinstance(args[1], ScalarType) else _itself(*args)


def where(condition: Any) -> Directive:
    return Directive("where", (condition,))


def reads(*regions: Any) -> Directive:
    return Directive("reads", sum(map(as_tuple, regions), ()))


def writes(*regions: Any) -> Directive:
    return Directive("writes", sum(map(as_tuple, regions), ()))


def block_attr(attrs: Any) -> Directive:
    return Directive("block_attr", (attrs,))


sblock_attr = block_attr


# Statements and expressions


def evaluate(value: Any) -> Directive:
    return Directive("evaluate", (value,))


def load(dtype: Any, data: Any, index: Any, predicate: Any = True) -> Value:
    element = flat_element(data, index)
    if dtype_name(dtype) != element.dtype or predicate is not True:
        raise Error(f"T.load can only read this buffer as {element.dtype}, and with no predicate")
    return element


def store(data: Any, index: Any, value: Any, predicate: Any = True) -> Directive:
    if predicate is not True:
        raise Error("T.store takes no predicate; put it under an `if`")
    return Directive("store", (flat_element(data, index), value))


def BufferLoad(buffer: Any, indices: Any) -> Any:
    return buffer[indices]


def buffer_store(buffer: Any, value: Any, indices: Any) -> Directive:
    return Directive("store", (buffer[indices], value))


# The math functions by their names in C, and by those of TVM's operators. C's `round` is not ours.
_IN_C = {*ops.MATH, "fabs", "fmod", "exp2", "log1p", "tan", "trunc", "copysign"} - {"round", "sigmoid"}
_BY_NAME = {f"{name}{suffix}": name for name in _IN_C for suffix in ("", "f")}
_BY_NAME |= {f"{prefix}.{name}": name for name in functions.__all__ for prefix in ("tir", "tirx", "prim")}


def _call_by_name(call: str) -> Callable[..., Value]:
    def by_name(*args: Any, dtype: Any = None) -> Value:
        match args if dtype is None else (dtype, *args):
            case (result, str(name), *operands) if name in _BY_NAME:
                return _cast(getattr(functions, _BY_NAME[name])(*operands, dtype=result), result)
        return forms.Intrinsic(call)(*args, dtype=dtype)

    return by_name


call_extern, call_pure_extern, call_intrin = map(_call_by_name, ("call_extern", "call_pure_extern", "call_intrin"))
cast = _cast


def Cast(dtype: Any, value: Any) -> Value:
    return _cast(value, dtype)


IntImm = FloatImm = Cast


def in_range(index: Any, extent: Any) -> Value:
    """Return `index`, checked to be in `range(extent)`. It keeps the check of a dimension that a schedule removed."""
    return apply("in_range", Value(to_index(index)), Value(to_index(extent)))


def at_most(length: Any, bound: Any) -> Value:
    """Return `length`, checked to be at most `bound`. The printer writes it for a loop whose length is loaded."""
    return apply("at_most", Value(to_index(length)), Value(to_index(bound)))


def _extremum(name: str) -> Callable[..., Any]:
    def extremum(first: Any, second: Any, *others: Any, dtype: Any = None) -> Any:
        values = (first, second, *others)
        if builtins.all(type(value) is int for value in values):
            return getattr(builtins, name)(values)
        return reduce(lambda a, b: apply(name, a, b), values)

    extremum.__qualname__ = f"T.{name}"
    return extremum


min = Min = _extremum("min")
max = Max = _extremum("max")
Add, Sub, Mul = (functions.function(name, 2) for name in ("add", "sub", "mul"))
Div, Mod, FloorDiv, FloorMod = functions.div, functions.truncmod, functions.floordiv, functions.floormod
And, Or, Not = functions.all, functions.any, functions.function("not", 1)
EQ, NE, LT, LE, GT, GE = (functions.function(name, 2) for name in ("eq", "ne", "lt", "le", "gt", "ge"))
BitwiseAnd, BitwiseOr, BitwiseXor = functions.bitwise_and, functions.bitwise_or, functions.bitwise_xor
BitwiseNot, LShift, RShift = functions.bitwise_not, functions.shift_left, functions.shift_right
