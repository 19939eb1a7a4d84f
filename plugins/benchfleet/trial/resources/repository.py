"""Git repositories: checkouts, and the commits that a bisection searches."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.suite.suite import Repository
from benchfleet.trial.resources.base import Cache, ReadyResource, ResourceContext
from benchfleet.trial.secrets import without_login

_ASK_TIMEOUT_S = 60
_MOST_COMMITS = 2000
_FORMAT = "--format=%H %<(72,trunc)%s"


def is_commit(revision: str) -> bool:
    """Returns whether a revision is a whole commit hash, which can't move."""
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", revision) is not None


def resolve(resource: Repository, context: ResourceContext) -> str:
    """Returns the commit that the repository's revision names now."""
    revision = resource.revision
    if is_commit(revision):
        return revision
    # In git's own order. `^{}` is the commit that an annotated tag points to.
    refs = (revision, f"refs/{revision}", f"refs/tags/{revision}", f"refs/heads/{revision}")
    names = [name for ref in refs for name in (f"{ref}^{{}}", ref)]
    listing = context.run("git", "ls-remote", "--", resource.repository, *names, timeout_s=_ASK_TIMEOUT_S)
    commits = {name: commit for commit, name in map(str.split, listing.splitlines())}
    if commit := next((commits[name] for name in names if name in commits), None):
        return commit
    if re.fullmatch(r"[0-9a-f]{7,}", revision):
        return revision
    raise BenchfleetError(f"{resource.repository} has no {revision!r}; give a branch, a tag or a commit")


def provide(resource: Repository, commit: str, cache: Cache, context: ResourceContext) -> ReadyResource:
    """Checks a commit out into the cache, with its submodules and without the URL's login."""
    address = without_login(resource.repository)

    def check_out(folder: Path) -> None:
        git = partial(context.run, "git", cwd=folder)
        context.run("git", "clone", "--no-checkout", "--", resource.repository, folder)
        try:
            git("cat-file", "-e", commit)
        except BenchfleetError:  # The commit is on no branch, like a pull request's.
            git("fetch", "origin", commit)
        git("checkout", "--detach", commit)
        git("submodule", "update", "--init", "--recursive")
        if address != resource.repository:
            git("remote", "set-url", "origin", address)
            git("submodule", "sync", "--recursive")

    folder, reused = cache.folder([address, commit], check_out)
    # It ends in "-dirty" once a job has edited tracked files, since the commit is then not what runs.
    head = context.run("git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*", cwd=folder)
    return ReadyResource(str(folder), f"{address} {resource.revision} at {head}", reused, commit=head)


def first_parent_commits(
    resource: Repository, good: str, bad: str, context: ResourceContext
) -> list[tuple[str, str]]:
    """Returns the hash and subject of the good commit, then of each first parent up to the bad one."""
    with tempfile.TemporaryDirectory() as folder:
        git = partial(context.run, "git", cwd=Path(folder))
        context.run("git", "clone", "--bare", "--filter=tree:0", "--", resource.repository, folder)
        first, last = _commit_of(good, git), _commit_of(bad, git)
        if first == last:
            raise BadInput(f"good and bad are the same commit, {first[:12]}")
        if git("rev-list", "-1", f"{last}..{first}"):
            raise BadInput(f"{good} is not an ancestor of {bad}; give the earlier commit as the good one")
        log = partial(git, "log", "--no-show-signature", "--first-parent", _FORMAT)
        later = log(f"-{_MOST_COMMITS + 1}", f"{first}..{last}").split("\n")
        if len(later) > _MOST_COMMITS:
            raise BadInput(f"over {_MOST_COMMITS:,} commits lie between {good} and {bad}; give nearer ones")
        lines = [log("-1", first), *reversed(later)]
    return [(commit, subject.strip()) for commit, _, subject in (line.partition(" ") for line in lines)]


def _commit_of(revision: str, git: Callable[..., str]) -> str:
    parse = partial(git, "rev-parse", "--verify", "--end-of-options")
    with suppress(BenchfleetError):
        return parse(f"{revision}^{{commit}}")
    with suppress(BenchfleetError):  # The commit is on no branch, like a pull request's.
        git("fetch", "--", "origin", revision)
        return parse("FETCH_HEAD^{commit}")
    raise BadInput(f"the repository has no {revision!r}; give a branch, a tag or a commit")
