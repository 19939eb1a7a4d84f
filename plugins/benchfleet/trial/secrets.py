"""Keeping a job's secrets, and the logins in URLs, out of everything that is stored."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from typing_extensions import Self

from benchfleet.suite.job import Job

_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
# Masking "1" or "true" everywhere would garble the output and hide nothing.
_SHORTEST_GUESSED_SECRET = 6
_LOGIN = re.compile(r"(?<=://)([^/\s]+)@")
_QUERY = re.compile(r"(://[^\s?]+)\?[^\s'\"]+")
# A user's name alone can be a token, but masking "git" everywhere would garble the text.
_SHORTEST_TOKEN = 8


class Secrets:
    """A set of secret values, and the masking of them in text."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = tuple(values)
        lines = {os.fsencode(line) for value in self.values for line in _lines_to_mask(value)}
        self._longest_first = sorted(lines, key=len, reverse=True)
        self.longest_bytes = max(map(len, lines), default=0)

    @classmethod
    def of(cls, job: Job, env: Mapping[str, str]) -> Self:
        """Returns the secrets in `env`: those the job lists, those named like one, and URLs' passwords."""
        values = [password for value in env.values() for password in _URL_PASSWORD.findall(value)]
        for name, value in env.items():
            if name in job.secrets or (job.is_secret(name) and len(value) >= _SHORTEST_GUESSED_SECRET):
                values.append(value)
        return cls(values)

    def mask(self, data: bytes) -> bytes:
        """Returns the bytes with `***` in place of each secret."""
        for value in self._longest_first:
            data = data.replace(value, b"***")
        return data

    def mask_text(self, text: str) -> str:
        """Returns the text with `***` in place of each secret."""
        return self.mask(os.fsencode(text)).decode(errors="replace")

    def copy_masked(self, source: Path, target: Path) -> None:
        """Copies a file, with each secret masked if it is text. Masking would corrupt any other file."""
        with source.open("rb") as original, target.open("wb") as copy:
            if self.values and b"\0" not in original.peek():
                copy.writelines(map(self.mask, original))
            else:
                shutil.copyfileobj(original, copy)


def without_login(text: str) -> str:
    """Returns the text without the `user:password@` of any URL in it."""
    return _LOGIN.sub("", text)


def redact(text: str, secrets: Secrets, declared: Any = "") -> str:
    """Returns the text without secrets, or URLs' logins and queries, even a password of `declared` alone."""
    parts = [login.split(":", 1) for login in _LOGIN.findall(str(declared))]
    tokens = [part[-1] for part in parts if part[1:] or len(part[0]) >= _SHORTEST_TOKEN]
    text = _QUERY.sub(r"\1", without_login(text))
    return secrets.mask_text(Secrets([*tokens, *map(unquote, tokens)]).mask_text(text))


def _lines_to_mask(value: str) -> list[str]:
    """Returns a secret's lines, as output is masked by line. Short ones, such as JSON's braces, are left."""
    lines = [line.strip() for line in value.splitlines() if line.strip()]
    return [line for line in lines if len(line) >= _SHORTEST_GUESSED_SECRET] or lines
