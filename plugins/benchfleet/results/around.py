"""The trials on either side of a change."""

from benchfleet.errors import BadInput
from benchfleet.results.accepting import find_by_id
from benchfleet.results.selection import Selection
from benchfleet.stats.changes import Change
from benchfleet.stats.environment import NIGHTS_AROUND


def trials_around(selection: Selection, change_id: str) -> tuple[Change, tuple[str, str]]:
    """The ids of a trial from before it and of one from after, even if it was placed a few nights out."""
    [change] = find_by_id(selection, [change_id])
    if not isinstance(change, Change) or change.definition.is_share or change.host is None:
        raise BadInput(f"{change_id} is about a sick host or a share of trials, and not a step in a metric")
    trials = selection.histories
    is_own = (trials["history_id"] == change.history_id) & (trials["host"] == change.host)
    nights = trials[is_own & trials["usable"]].drop_duplicates("night", keep="last")
    is_after = nights["night_at"] >= change.first_at
    reach = max(NIGHTS_AROUND) + 1
    before = nights["trial_id"][~is_after].tail(min(reach, change.nights_before))
    after = nights["trial_id"][is_after].head(min(reach, change.nights_after))
    if before.empty or after.empty:
        raise BadInput(f"change {change_id} has no usable trial on one of its sides")
    return change, (before.iloc[0], after.iloc[-1])
