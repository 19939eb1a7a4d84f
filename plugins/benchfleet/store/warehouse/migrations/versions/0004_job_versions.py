"""Which trials have changed since an analysis last read them. Migrating fills the table."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "job_versions",
        sa.Column("campaign_id", sa.Text()),
        sa.Column("suite", sa.Text()),
        sa.Column("job", sa.Text()),
        sa.Column("trials", sa.BigInteger()),
        sa.Column("version", sa.Text()),
    )
    op.create_index("versions_by_campaign", "job_versions", ["campaign_id"])
