"""Translating some nodes of an ATen graph into one graph of ours."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from sketchtune.errors import Error
from sketchtune.importers.torch.aten import TRANSLATIONS
from sketchtune.importers.torch.aten.registry import overloads
from sketchtune.importers.torch.sizes import Sizes
from sketchtune.importers.torch.tensors import DTYPES, inverse, why_unreadable
from sketchtune.importers.torch.terms import Emitter, Term
from sketchtune.ir.dtypes import Array
from sketchtune.ir.spelling import Namer
from sketchtune.models.graph import Graph, TensorType
from sketchtune.models.graph_builder import GraphBuilder

Ports = Mapping[str, tuple[Node, Sequence[int]]]  # by name: a tensor's node, and the order of its dimensions in memory


def example(node: Node) -> Any:
    """Return what tracing knows of a node's result: a fake tensor, a symbolic number, or a sequence of those."""
    return node.meta.get("val")


def is_operator(node: Node) -> bool:
    """Whether a node calls an operator on tensors, and is no arithmetic on sizes or choice among results."""
    is_number = isinstance(example(node), torch.SymInt | torch.SymBool | torch.SymFloat | int | float)
    return node.op == "call_function" and node.target is not operator.getitem and not is_number


def operands(node: Node) -> list[Node]:
    """Return the nodes whose elements a node reads. Of the others it needs only the sizes."""
    read = (
        node.all_input_nodes[1:]
        if node.target in _SHAPED_LIKE and node.args.count(node.args[0]) == 1
        else node.all_input_nodes
    )
    return [each for each in read if not isinstance(example(each), torch.SymInt | int) and not _is_empty(example(each))]


_SHAPED_LIKE = set(
    overloads("copy fill.Scalar fill.Tensor full_like new_full new_ones new_zeros ones_like zero zeros_like")
)


def _is_empty(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and any(isinstance(size, int) and size == 0 for size in value.shape)


class Translator:
    """Builds a graph from nodes in order. An operand is an earlier node, an input, or a constant."""

    def __init__(
        self,
        inputs: Ports,
        outputs: Ports,
        sizes: Sizes,
        constant: Callable[[Node], Array],
        names: Namer,
        others: Mapping[str, TensorType] | None = None,
    ) -> None:
        """`names` names the values, so graphs that share it can be put side by side. No node reads the `others`."""
        self._sizes, self._outputs, self._constant = sizes, outputs, constant
        types = {name: self._type(example(node), order) for name, (node, order) in inputs.items()}
        self._builder = GraphBuilder(types | dict(others or {}), outputs)
        self._builder.names = names
        self._terms: dict[Node, Any] = {}
        self._by_expression: dict[str, Any] = {}
        for name, (node, order) in inputs.items():
            g = Emitter(self._builder, node.name, "input")
            self._terms[node] = g.permute(g.term(name), inverse(order))

    def add(self, node: Node) -> None:
        """Translate a node. It is an `Error` if that cannot be done."""
        if node.target is operator.getitem:
            self._terms[node] = self._terms[node.args[0]][node.args[1]]
            return
        read = operands(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: self._argument(each, each in read))
        expression = repr((node.target, args, kwargs))  # Layers often compute one mask again and again.
        if expression not in self._by_expression:
            self._by_expression[expression] = self._translated(node, args, kwargs)
        self._terms[node] = self._by_expression[expression]

    def finish(self) -> Graph:
        results = {}
        for name, (node, order) in self._outputs.items():
            results[name] = Emitter(self._builder, node.name, "output").permute(self._argument(node, True), order).name
        if refusals := self._builder.refusals(results.values()):
            raise Error(*refusals)
        return self._builder.finish(results)

    def _translated(self, node: Node, args: Any, kwargs: Any) -> Any:
        is_several = not isinstance(example(node), torch.Tensor)
        types = [None if x is None else self._type(x) for x in (example(node) if is_several else [example(node)])]
        g = Emitter(self._builder, node.name, node.target.overloadpacket.__name__.strip("_"))
        g = replace(g, shape=types[0].dims, dtype=types[0].dtype) if types[0] else g
        g = replace(g, source=next(map(example, node.all_input_nodes), None))
        returned = TRANSLATIONS[node.target](g, *args, **kwargs)
        terms = dict(enumerate(returned if is_several else [returned]))
        for position in [user.args[1] for user in node.users] if is_several else [0]:
            term, kind = terms.get(position), types[position]
            if term is None or kind is None or term.shape != kind.dims:
                raise Error(f"its result {position} is not supported with these arguments")
        converted = {at: g.cast(term, kind.dtype) for at, term in terms.items() if (kind := types[at])}
        return converted if is_several else converted[0]

    def _argument(self, node: Node, is_read: bool) -> Any:
        if not isinstance(value := example(node), torch.Tensor):
            return self._sizes.of(value)
        if not is_read:
            return Term("", (kind := self._type(value)).dims, kind.dtype)
        if node not in self._terms:
            array = self._constant(node)
            expression = repr((array.dtype, array.tolist())) if array.size == 1 else node.name
            if expression not in self._by_expression:
                name = self._builder.add_constant(node.name, array)
                self._by_expression[expression] = Emitter(self._builder, node.name, "constant").term(name)
            self._terms[node] = self._by_expression[expression]
        return self._terms[node]

    def _type(self, tensor: torch.Tensor, order: Iterable[int] | None = None) -> TensorType:
        dims = range(tensor.ndim) if order is None else order
        return TensorType(tuple(self._sizes.of(tensor.shape[dim]) for dim in dims), DTYPES[tensor.dtype])


def why_refused(node: Node, sizes: Sizes) -> str | None:
    """Return why a call of an operator cannot be translated, or None if it can. It is tried in a graph of its own."""
    if node.target not in TRANSLATIONS:
        return "it has no translation"
    if any(user.target is not operator.getitem for user in node.users) and isinstance(example(node), list | tuple):
        return "its results are used as one list"
    given, results = [example(each) for each in node.all_input_nodes], tree_leaves(example(node))
    tensors = [x for x in (*given, *results) if isinstance(x, torch.Tensor)]
    if reason := next(filter(None, map(why_unreadable, tensors)), None):
        return reason
    if _is_empty(results[0]) or (node.target is not torch.ops.aten.cat.default and any(map(_is_empty, given))):
        return "a tensor is empty"
    if not all(isinstance(example(each), torch.Tensor) for each in operands(node)):
        return "it is given a number that is known only at the call"
    inputs = {each.name: (each, range(example(each).ndim)) for each in operands(node)}
    try:
        Translator(inputs, {}, sizes, NotImplemented, Namer(inputs)).add(node)
    except Error as error:
        return "; ".join(map(str, error.args))
    return None
