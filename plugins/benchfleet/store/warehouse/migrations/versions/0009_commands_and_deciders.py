"""Decisions say who made them, and trials how their jobs were defined."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for table in ("exclusions", "annotations"):
        op.add_column(table, sa.Column("recorded_by", sa.Text()))
    op.add_column("trials", sa.Column("job_digests", sa.Text()))
    op.add_column("campaigns", sa.Column("cancelled", sa.Boolean()))
