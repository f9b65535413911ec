"""One number that the cost model knows about a store."""

from typing import Any, TypeAlias

# Its name, its value (or an array of one for each of many stores), and a sentence that says what it means.
Feature: TypeAlias = tuple[str, Any, str]
