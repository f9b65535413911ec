"""TVM's objects as it saves them: a JSON list of nodes, which refer to each other by position.

Older releases write `{"type_key": "tir.Add", "attrs": {"a": "5"}}`, with every field as a string. Newer ones write
`{"type": "prim.Add", "data": {"a": 5}}`, and a string is a node of its own. `Node` hides the difference.
"""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass, field
from typing import Any

_RENAMED = {"SBlock": "Block", "SBlockRealize": "BlockRealize", "TensorLoad": "BufferLoad", "SizeVar": "Var"}


class Graph:
    def __init__(self, text: str | bytes) -> None:
        saved = json.loads(text)
        self.is_old = "root" in saved
        self.entries: list[dict[str, Any]] = saved["nodes"]
        self.root = Node(self, saved["root" if self.is_old else "root_index"])
        nodes = [Node(self, position) for position in range(len(self.entries))]
        integers = {node.position for node in nodes if node.kind == "int"}
        # The newest releases keep an integer's value in another node. A 0 in place would be the node of None.
        self.boxes_integers = all(node.fields["value"] in integers for node in nodes if node.kind == "IntImm")


@dataclass(frozen=True)
class Node:
    graph: Graph = field(repr=False)
    position: int

    @property
    def _entry(self) -> dict[str, Any]:
        return self.graph.entries[self.position]

    @property
    def kind(self) -> str:
        """The class without its namespace, which releases change."""
        name: str = self._entry["type_key" if self.graph.is_old else "type"].rpartition(".")[2]
        return _RENAMED.get(name, name or "None")

    @property
    def fields(self) -> dict[str, Any]:
        return self._entry.get("attrs" if self.graph.is_old else "data") or {}

    def __bool__(self) -> bool:
        return self.kind != "None"

    def child(self, *names: str) -> Node:
        """The node in the first of these fields that this release has; else the node of None."""
        return Node(self.graph, next((int(self.fields[name]) for name in names if name in self.fields), 0))

    def items(self, *names: str) -> list[Node]:
        """The items of this array, or of the one in a field."""
        array = self.child(*names) if names else self
        return [Node(self.graph, position) for position in array._entry.get("data") or ()]

    def pairs(self, name: str) -> list[tuple[Node | str, Node]]:
        """The keys and values of the map in a field."""
        items, keys = self.items(name), self.child(name)._entry.get("keys")
        return list(zip(keys, items) if keys else zip(items[::2], items[1::2]))

    def text(self, *names: str) -> str:
        """The string in a field."""
        given = next(self.fields[name] for name in names if name in self.fields)
        is_node = not isinstance(given, str) or (given.isdecimal() and self.child(*names).kind == "String")
        return str(self.child(*names).plain if is_node else given)

    @property
    def plain(self) -> Any:
        """The value of a string or a number, or an operator's name."""
        entry = self._entry
        if self.kind == "IntImm":
            return int(self.child("value").plain if self.graph.boxes_integers else self.fields["value"])
        if self.kind == "FloatImm":
            return float(self.fields["value"])
        if self.kind == "StringImm":
            return self.text("value")
        if "repr_b64" in entry:
            return base64.b64decode(entry["repr_b64"]).decode()
        return entry.get("repr_str", "") if self.graph.is_old else entry["data"]

    @property
    def dtype(self) -> str:
        typed = self if "dtype" in self.fields else self.child("ty")
        stated = typed.fields.get("dtype", "handle")
        return stated if isinstance(stated, str) else typed.child("dtype").dtype
