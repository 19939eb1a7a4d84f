"""What people say of results. Each is a decision, and a row of `exclusions` or `annotations`."""

from __future__ import annotations

from pydantic import AwareDatetime, BaseModel


class Exclusion(BaseModel, use_attribute_docstrings=True):
    """A decision to leave a campaign or a trial out of every history and statistic."""

    campaign_id: str
    """The campaign that is excluded, or that the trial is in."""
    trial_id: str | None = None
    """NULL if the whole campaign is excluded."""
    note: str
    """Why it was excluded."""
    recorded_at: AwareDatetime
    """When it was excluded, in UTC."""


class Annotation(BaseModel, use_attribute_docstrings=True):
    """A note on something that happened, such as an upgrade, to be shown beside the results."""

    annotation_id: str
    """What `benchfleet annotate --undo` takes."""
    text: str
    """What happened."""
    host: str | None = None
    """The host that it is about. NULL if it is about every host."""
    at: AwareDatetime
    """When it happened, in UTC."""
