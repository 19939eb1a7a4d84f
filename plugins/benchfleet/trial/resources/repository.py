"""Git repositories: checkouts, and the commits that a bisection searches."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.suite.suite import Repository
from benchfleet.trial.resources.base import Cache, ReadyResource, ResourceContext
from benchfleet.trial.secrets import without_login

_ASK_TIMEOUT_S = 60
_MOST_COMMITS = 2000
_NOT_THERE = "find remote ref|not our ref|unadvertised object|invalid refspec|Needed a single revision"
"""What git says when the other end has answered that it has no such commit."""
_FORMAT = "--format=%H %P:%<(72,trunc)%s"


class Commit(NamedTuple):
    """One commit on the line that a bisection searches."""

    hash: str
    subject: str
    merged: list[str]
    """Its parents other than the commit before it on the line."""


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
    raise BadInput(f"{resource.repository} has no {revision!r}; give a branch, a tag or a commit")


def provide(resource: Repository, commit: str, cache: Cache, context: ResourceContext) -> ReadyResource:
    """Checks a commit out into the cache, with its submodules and without the URL's login."""
    address = without_login(resource.repository)

    def check_out(folder: Path) -> None:
        git = partial(context.run, "git", cwd=folder)
        context.run("git", "clone", "--no-checkout", "--", resource.repository, folder)
        git("checkout", "--detach", _commit_of(commit, git))
        git("submodule", "update", "--init", "--recursive")
        if address != resource.repository:
            git("remote", "set-url", "origin", address)
            git("submodule", "sync", "--recursive")

    folder, reused = cache.folder([address, commit], check_out)
    # It ends in "-dirty" once a job has edited tracked files, since the commit is then not what runs.
    head = context.run("git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*", cwd=folder)
    return ReadyResource(str(folder), f"{address} {resource.revision} at {head}", reused, commit=head)


def check_revision(resource: Repository, context: ResourceContext) -> None:
    """Raises BadInput if the repository lacks its revision. One that doesn't answer is left to the host."""
    try:
        # A hash has to be looked for in the history. A clone has no time limit, so first see that it answers.
        if resolve(resource, context) == resource.revision:
            context.run("git", "ls-remote", "--", resource.repository, "HEAD", timeout_s=_ASK_TIMEOUT_S)
            with _history(resource, context) as git:
                _commit_of(resource.revision, git)
    except BenchfleetError as error:
        if isinstance(error, BadInput):
            raise


def commits_between(resource: Repository, good: str, bad: str, context: ResourceContext) -> list[Commit]:
    """Returns a line of commits from the good one to the bad one, each a parent of the next.

    It follows first parents, except at a merge whose first parent doesn't have the good commit. A commit
    without that would differ from the good end by more than its own changes.
    """
    with _history(resource, context) as git, tempfile.NamedTemporaryFile() as listing:
        first, last = _commit_of(good, git), _commit_of(bad, git)
        if first == last:
            raise BadInput(f"good and bad are the same commit, {first[:12]}")
        if git("rev-list", "-1", f"{last}..{first}"):
            raise BadInput(f"{good} is not an ancestor of {bad}; give the earlier commit as the good one")
        log = partial(git, "log", "--no-show-signature", _FORMAT)
        log(f"--output={listing.name}", "--ancestry-path", f"{first}..{last}")
        lines = [*listing.read().decode(errors="replace").split("\n")[:-1], log("-1", first)]
    listed = [(hashes.split(), subject.strip()) for hashes, _, subject in (x.partition(":") for x in lines)]
    descendants = {commit: (parents, subject) for (commit, *parents), subject in listed}
    line, commit = [], last
    while commit != first:
        parents, subject = descendants[commit]
        before = next(parent for parent in parents if parent in descendants)
        line.append(Commit(commit, subject, [parent for parent in parents if parent != before]))
        commit = before
    if len(line) > _MOST_COMMITS:
        raise BadInput(f"over {_MOST_COMMITS:,} commits lie between {good} and {bad}; give nearer ones")
    return [Commit(first, descendants[first][1], []), *reversed(line)]


@contextmanager
def _history(resource: Repository, context: ResourceContext) -> Iterator[Callable[..., str]]:
    """Yields git, to be run in a temporary copy of the repository's commits that has none of their files."""
    with tempfile.TemporaryDirectory() as folder:
        context.run("git", "clone", "--bare", "--filter=tree:0", "--", resource.repository, folder)
        yield partial(context.run, "git", cwd=Path(folder))


def _commit_of(revision: str, git: Callable[..., str]) -> str:
    parse = partial(git, "rev-parse", "--verify", "--end-of-options")
    with suppress(BenchfleetError):
        return parse(f"{revision}^{{commit}}")
    try:  # The commit may be on no branch, like a pull request's.
        git("fetch", "--", "origin", revision)
        return parse("FETCH_HEAD^{commit}")
    except BenchfleetError as error:
        if not re.search(_NOT_THERE, str(error)):
            raise
    raise BadInput(f"the repository has no {revision!r}; give a branch, a tag or a commit")
