"""Alembic's scripts. Importing Alembic takes a while, so this is loaded only for an older database."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection

# Alembic hands its context to the scripts through module globals.
_one_at_a_time = threading.Lock()


def upgrade(connection: Connection) -> None:
    """Bring the schema up to date, within the caller's transaction."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _one_at_a_time:
        command.upgrade(config, "head")
