"""Git checkouts."""

import re
from pathlib import Path

from benchfleet.errors import BenchfleetError
from benchfleet.suite.resources import Repository
from benchfleet.trial.resources.cache import Cache
from benchfleet.trial.resources.commands import run
from benchfleet.trial.resources.credentials import without_login
from benchfleet.trial.resources.site import ReadyResource, Site

_ASK_TIMEOUT_S = 60


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", revision) is not None


def resolve(resource: Repository, site: Site) -> str:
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


def provide(resource: Repository, commit: str, cache: Cache, site: Site) -> ReadyResource:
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
