"""A kernel as an operator of PyTorch's, which eager mode, autograd and `torch.compile` all know."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sketchtune.analysis.roles import Param
from sketchtune.errors import Error
from sketchtune.ir import dtypes, polynomials
from sketchtune.ir.sizes import size_of
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.pytorch.calls import dtype_of
from sketchtune.runtime.signature import Signature

NAMESPACE = "sketchtune"  # of an operator whose name gives none


def register(kernel: Any, signature: Signature, name: object, backward: object) -> Any:
    """Define the operator and return it. It takes the kernel's parameters in order, without the outputs."""
    if not isinstance(name, str) or not re.fullmatch(r"([A-Za-z_]\w*::)?[A-Za-z_]\w*", name, re.ASCII):
        raise Error(f"{name!r} cannot name an operator; write it like 'my_library::my_operator'")
    if isinstance(backward, PrimFunc):
        raise Error(f"backward must be a kernel, and {backward.name} is not compiled yet; pass it to compile first")
    if not (backward is None or callable(backward)):
        raise Error(f"backward must be a kernel, or a function of ctx and the outputs' gradients, not {backward!r}")
    name = name if "::" in name else f"{NAMESPACE}::{name}"
    passed = [param for param in signature.params if param.role != "output"]
    outputs = [param for param in signature.params if param.role == "output"]
    updated = [f"arg{place}" for place, param in enumerate(passed) if param.role == "inplace"]
    if not any(signature.is_array(param) for param in passed):
        raise Error(f"{kernel.func.name} takes no array, so PyTorch could not tell its device; call the kernel itself")
    if backward and updated:
        raise Error(f"{kernel.func.name} updates an array in place, so it can have no backward; give it an output")

    def run(*args: Any) -> Any:
        return kernel(*(arg.detach() if isinstance(arg, torch.Tensor) and arg.requires_grad else arg for arg in args))

    def results_for_tracing(*args: Any) -> Any:
        sizes, like = signature.unchecked_sizes(args), next(arg for arg in args if isinstance(arg, torch.Tensor))
        shapes = [[polynomials.evaluated(size_of(extent), sizes) for extent in param.shape] for param in outputs]
        results = [like.new_empty(shape, dtype=dtype_of(param.dtype)) for shape, param in zip(shapes, outputs)]
        return results[0] if len(results) == 1 else tuple(results) or None

    arguments = ", ".join(f"{_type_of(param, place, signature)} arg{place}" for place, param in enumerate(passed))
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * len(outputs))})"
    operator = torch.library.custom_op(name, run, mutates_args=updated, device_types=kernel.target.kind, schema=schema)
    operator.register_fake(results_for_tracing)
    if backward is not None:
        is_kernel = isinstance(backward, type(kernel))
        gradients = _from_kernel(backward, name, passed, signature) if is_kernel else backward
        operator.register_autograd(gradients, setup_context=_remember)
    return operator


def _type_of(param: Param, place: int, signature: Signature) -> str:
    if signature.is_array(param):
        return f"Tensor(a{place}!)" if param.role == "inplace" else "Tensor"
    return "bool" if param.dtype == "bool" else "float" if dtypes.is_float(param.dtype) else "SymInt"


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    outputs = output if isinstance(output, tuple) else (output,)
    ctx.save_for_backward(*(each for each in inputs if isinstance(each, torch.Tensor)), *outputs)
    ctx.scalars = tuple(each for each in inputs if not isinstance(each, torch.Tensor))


def _from_kernel(kernel: Any, name: str, passed: Sequence[Param], signature: Signature) -> Callable[..., Any]:
    """Make a backward of a kernel from the arguments and the outputs' gradients to those of the float arrays."""
    has_gradient = [signature.is_array(param) and dtypes.is_float(param.dtype) for param in passed]
    roles, outputs = [param.role for param in kernel.params], len(signature.params) - len(passed)
    if (roles.count("input"), roles.count("output")) != (len(passed) + outputs, sum(has_gradient)):
        raise Error(
            f"the backward of {name} must take its {len(passed)} arguments and then a gradient for each of its "
            f"{outputs} outputs, and give one for each of its {sum(has_gradient)} float arrays"
        )
    operator = kernel.as_torch_op(f"{name}_backward")

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        tensors, scalars = iter(ctx.saved_tensors), iter(ctx.scalars)
        found = operator(*(next(tensors if signature.is_array(param) else scalars) for param in passed), *gradients)
        results = iter(found if isinstance(found, tuple) else (found,))
        return tuple(next(results) if has else None for has in has_gradient)

    return backward
