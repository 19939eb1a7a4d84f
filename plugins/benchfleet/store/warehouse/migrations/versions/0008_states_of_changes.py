"""A change for the worse has a state, only trusted trials are usable, and the analysis keeps no copy."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("changes", sa.Column("state", sa.Text()))
    op.add_column("changes", sa.Column("standing_pct", sa.Double()))
    # An analysis follows, and finds those that were undone. If it is interrupted, none is hidden.
    op.execute("UPDATE changes SET state = CASE WHEN accepted THEN 'accepted' ELSE 'open' END WHERE worse")
    op.execute(
        """
        UPDATE campaigns SET usable_trials = (
            SELECT COUNT(*) FROM trials
            WHERE trials.campaign_id = campaigns.campaign_id AND verdict = 'trusted'
                AND COALESCE(status, 'succeeded') = 'succeeded'
        )
        WHERE usable_trials IS NOT NULL
        """
    )
    op.drop_table("job_versions")
