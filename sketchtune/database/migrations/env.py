"""Alembic runs this file to apply the scripts in `versions`."""

from alembic import context

from sketchtune.database import schema

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=schema.metadata,
    version_table=schema.version.name,
)
context.run_migrations()
