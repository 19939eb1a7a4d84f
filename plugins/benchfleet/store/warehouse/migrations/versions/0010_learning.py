"""The metric `learning`, what an A/B found of learning and work, and bisections of a variable's values."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("trials", sa.Column("learning", sa.Double()))
    op.add_column("trials", sa.Column("learning_steps", sa.Text()))
    # A metric is NULL only with a reason.
    op.execute(
        "INSERT INTO null_reasons (reasons_id, metric, reason) SELECT DISTINCT reasons_id, 'learning', "
        "'Not measured.' FROM null_reasons "
        "WHERE reasons_id NOT IN (SELECT reasons_id FROM null_reasons WHERE metric = 'learning')"
    )
    for name in ("learning", "learning_reason", "work_difference"):
        op.add_column("ab_results", sa.Column(name, sa.Text()))
    op.add_column("bisect_results", sa.Column("value", sa.Text()))
