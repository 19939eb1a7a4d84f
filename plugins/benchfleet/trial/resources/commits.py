"""The commits that a bisection looks among."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.suite.resources import Repository
from benchfleet.trial.resources.commands import run
from benchfleet.trial.resources.site import Site

MOST_COMMITS = 2000
_FORMAT = "--format=%H %<(72,trunc)%s"


def first_parent_commits(resource: Repository, good: str, bad: str, site: Site) -> list[tuple[str, str]]:
    """The good commit, then each first parent up to the bad one, with its subject. A merge counts as one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(
            ["git", "clone", "--bare", "--filter=tree:0", "--", resource.repository, folder],
            site,
            site.suite_dir,
        )
        first, last = (_commit(revision, folder, site) for revision in (good, bad))
        if first == last:
            raise BadInput(f"good and bad are the same commit, {first[:12]}")
        if run(["git", "rev-list", "-1", f"{last}..{first}"], site, folder):
            raise BadInput(f"{good} is not an ancestor of {bad}; give the earlier commit as the good one")
        log = ["git", "log", "--no-show-signature", "--first-parent", _FORMAT]
        later = run([*log, f"-{MOST_COMMITS + 1}", f"{first}..{last}"], site, folder).split("\n")
        if len(later) > MOST_COMMITS:
            raise BadInput(f"over {MOST_COMMITS:,} commits lie between {good} and {bad}; give nearer ones")
        lines = [run([*log, "-1", first], site, folder), *reversed(later)]
    return [(commit, subject.strip()) for commit, _, subject in (line.partition(" ") for line in lines)]


def _commit(revision: str, clone: Path, site: Site) -> str:
    parse = ["git", "rev-parse", "--verify", "--end-of-options"]
    with suppress(BenchfleetError):
        return run([*parse, f"{revision}^{{commit}}"], site, clone)
    with suppress(BenchfleetError):  # On no branch, as a pull request's is.
        run(["git", "fetch", "--", "origin", revision], site, clone)
        return run([*parse, "FETCH_HEAD^{commit}"], site, clone)
    raise BadInput(f"the repository has no {revision!r}; give a branch, a tag or a commit")
