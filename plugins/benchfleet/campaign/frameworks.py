"""Whether this machine has the frameworks that a campaign's built-in workloads need."""

from importlib.util import find_spec
from itertools import pairwise

from benchfleet.errors import BadInput
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.fleet import LOCAL
from benchfleet.suite.placeholders import fill_command

_MODULES_OF_EXTRAS = {
    "pytorch": ("torch",),
    "jax": ("jax", "keras"),
    "tensorflow": ("tensorflow", "keras"),
    "huggingface": ("torch", "transformers", "accelerate"),
}
_EXTRAS_OF_SCRIPTS = {"{workloads}/check_node.py": "pytorch", "{workloads}/huggingface_llm.py": "huggingface"}


def without_missing_frameworks(campaign: Campaign) -> tuple[Campaign, list[str]]:
    """Without the jobs that are to run only `if_installed`, and why. Raises if another lacks its framework.

    Only `local` is known to have this Python. On other hosts, the workload names the extra as it starts.
    """
    lacking: dict[str, set[str]] = {}
    for case in campaign.cases if LOCAL in campaign.hosts and not campaign.resumption else ():
        extra = _extra_of(case)
        if not all(map(find_spec, _MODULES_OF_EXTRAS.get(extra, ()))):
            lacking.setdefault(case.job.name, set()).add(extra)
    if not lacking:
        return campaign, []
    reasons = {
        job: f"the job {job} needs {' and '.join(sorted(extras))}; "
        f"install benchfleet again with its extra, as benchfleet[{','.join(sorted(extras))}]"
        for job, extras in lacking.items()
    }
    kept = [job for job in campaign.suite.jobs if job.name not in lacking]
    for job in campaign.suite.jobs:
        if job.name in lacking and not (job.if_installed and kept and not campaign.experiment):
            raise BadInput(reasons[job.name])
    return campaign.changed(suite=campaign.suite.model_copy(update={"jobs": kept})), list(reasons.values())


def _extra_of(case: Case) -> str:
    words = fill_command(case.job.command, case.preview_values, check_shell=False)
    if words[0] != "{python}" or case.job.container or "PYTHONPATH" in case.job.env:
        return ""
    if "{workloads}/train.py" in words:
        return dict(pairwise(words)).get("--framework", "")
    return next((extra for script, extra in _EXTRAS_OF_SCRIPTS.items() if script in words), "")
