"""A finding says which column its expectation checks. Until now, only the wording of its evidence did."""

import sqlalchemy as sa
from alembic import op

from benchfleet.schema.raw_format import expectation_column_in

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("trial_findings", sa.Column("expectation_column", sa.Text()))
    connection = op.get_bind()
    query = "SELECT trial_id, position, evidence FROM trial_findings WHERE evidence LIKE '%; expected %'"
    rows = [
        {"trial_id": trial_id, "position": position, "checked": column}
        for trial_id, position, evidence in connection.execute(sa.text(query))
        if (column := expectation_column_in(evidence))
    ]
    update = (
        "UPDATE trial_findings SET expectation_column = :checked "
        "WHERE trial_id = :trial_id AND position = :position"
    )
    if rows:
        connection.execute(sa.text(update), rows)
