"""A database that does not exist yet. Importing SQLAlchemy to find it empty would be an eighth of a cached compile."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_PLAIN_PATH = re.compile(r"[^:=~\0]+")  # Anything else may be a URL, or be refused.


@dataclass(frozen=True)
class AbsentDatabase:
    """It answers what `compile` asks of a `Database` on its way to a guess."""

    name: str

    def in_order_of_merit(self, func: object, target: object) -> tuple[()]:
        return ()

    def alike(self, kind: object) -> tuple[()]:
        return ()

    def __str__(self) -> str:
        return self.name


def if_absent(location: object) -> AbsentDatabase | None:
    if location is None:
        return AbsentDatabase("the database in memory")
    if isinstance(location, str | Path) and _PLAIN_PATH.fullmatch(str(location)) and not os.path.exists(location):
        return AbsentDatabase(str(Path(location).absolute()))
    return None
