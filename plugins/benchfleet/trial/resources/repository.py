"""Git repositories: checkouts, and the commits that a bisection searches."""

from __future__ import annotations

import re
import tempfile
from contextlib import suppress
from pathlib import Path

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.suite.suite import Repository
from benchfleet.trial.resources.base import Cache, ReadyResource, ResourceContext, run
from benchfleet.trial.secrets import without_login

_ASK_TIMEOUT_S = 60
MOST_COMMITS = 2000
_FORMAT = "--format=%H %<(72,trunc)%s"


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", revision) is not None


def resolve(resource: Repository, site: ResourceContext) -> str:
    revision = resource.revision
    if is_commit(revision):
        return revision
    # In git's own order. `^{}` is the commit that an annotated tag points to.
    refs = (revision, f"refs/{revision}", f"refs/tags/{revision}", f"refs/heads/{revision}")
    names = [name for ref in refs for name in (f"{ref}^{{}}", ref)]
    listing = run(
        ["git", "ls-remote", "--", resource.repository, *names], site, site.suite_dir, _ASK_TIMEOUT_S
    )
    commits = {name: commit for commit, name in map(str.split, listing.splitlines())}
    if commit := next((commits[name] for name in names if name in commits), None):
        return commit
    if re.fullmatch(r"[0-9a-f]{7,}", revision):
        return revision
    raise BenchfleetError(f"{resource.repository} has no {revision!r}; give a branch, a tag or a commit")


def provide(resource: Repository, commit: str, cache: Cache, site: ResourceContext) -> ReadyResource:
    address = without_login(resource.repository)

    def check_out(folder: Path) -> None:
        run(["git", "clone", "--no-checkout", "--", resource.repository, folder], site, site.suite_dir)
        try:
            run(["git", "cat-file", "-e", commit], site, folder)
        except BenchfleetError:  # On no branch, as a pull request's is.
            run(["git", "fetch", "origin", commit], site, folder)
        run(["git", "checkout", "--detach", commit], site, folder)
        run(["git", "submodule", "update", "--init", "--recursive"], site, folder)
        if address != resource.repository:
            run(["git", "remote", "set-url", "origin", address], site, folder)
            run(["git", "submodule", "sync", "--recursive"], site, folder)

    folder, reused = cache.folder([address, commit], check_out)
    # With "-dirty" once a job has edited tracked files: the commit is then not what runs.
    found = run(["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"], site, folder)
    return ReadyResource(str(folder), f"{address} {resource.revision} at {found}", reused, commit=found)


def first_parent_commits(
    resource: Repository, good: str, bad: str, site: ResourceContext
) -> list[tuple[str, str]]:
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


def _commit(revision: str, clone: Path, site: ResourceContext) -> str:
    parse = ["git", "rev-parse", "--verify", "--end-of-options"]
    with suppress(BenchfleetError):
        return run([*parse, f"{revision}^{{commit}}"], site, clone)
    with suppress(BenchfleetError):  # On no branch, as a pull request's is.
        run(["git", "fetch", "--", "origin", revision], site, clone)
        return run([*parse, "FETCH_HEAD^{commit}"], site, clone)
    raise BadInput(f"the repository has no {revision!r}; give a branch, a tag or a commit")
