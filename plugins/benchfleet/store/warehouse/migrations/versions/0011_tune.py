"""The settings that `tune` tried."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "tune_results",
        sa.Column("campaign_id", sa.Text(), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sa.Column("changes", sa.Text()),
        *(sa.Column(name, sa.Double()) for name in ("ratio", "ratio_low", "ratio_high")),
        sa.Column("learning", sa.Text()),
        sa.Column("outcome", sa.Text()),
        sa.Column("reason", sa.Text()),
    )
