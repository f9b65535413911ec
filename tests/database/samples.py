"""A small program and its trials, and a way past `Database` to the tables."""

from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from sketchtune.database import Database, Trial
from sketchtune.ir import te
from sketchtune.ir.schedule import Schedule
from sketchtune.target import Target

CPU = Target("cpu", cores=4)
FORMATS = Path(__file__).with_name("formats")


def double(size=64, names="AB"):
    a = te.placeholder((size,), "float32", name=names[0])
    return te.create_prim_func([a, te.compute((size,), lambda i: a[i] * 2, name=names[1])])


FUNC = double()


def split(factor):
    schedule = Schedule(FUNC)
    schedule.split(schedule.get_loops("B")[0], [None, factor])
    return schedule


def add(db, *latencies, func=FUNC, target=CPU, **fields):
    return db.add(func, target, [Trial(split(2).trace, latency, **fields) for latency in latencies])


def read(location):
    with Database(location) as db:
        return db.records()


@contextmanager
def connected(location):
    if isinstance(location, Path):
        url = sa.URL.create("sqlite", database=str(location))
    else:
        url = sa.make_url(location).set(drivername="postgresql+psycopg")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        yield connection


def sql(location, statement, **values):
    with connected(location) as connection:
        result = connection.execute(sa.text(statement), values)
        return result.all() if result.returns_rows else None
