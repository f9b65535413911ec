"""Tuning records, kept in SQL."""

from sketchtune.database.record import Counts, Measurement, Pruned, Record, Trial, Workload
from sketchtune.database.store import DEFAULT_PATH, Database
from sketchtune.errors import DatabaseError

__all__ = [
    "DEFAULT_PATH",
    "Counts",
    "Database",
    "DatabaseError",
    "Measurement",
    "Pruned",
    "Record",
    "Trial",
    "Workload",
]
