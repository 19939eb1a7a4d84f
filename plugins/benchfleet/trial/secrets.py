"""Keeping a job's secrets, and the logins in URLs, out of everything that is stored."""

import os
import re
from collections.abc import Iterable, Mapping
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
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = tuple(values)
        lines = {os.fsencode(line) for value in self.values for line in _telling_lines(value)}
        self._values = sorted(lines, key=len, reverse=True)
        self.longest_bytes = max(map(len, lines), default=0)

    @classmethod
    def of(cls, job: Job, env: Mapping[str, str]) -> Self:
        values = [password for value in env.values() for password in _URL_PASSWORD.findall(value)]
        for name, value in env.items():
            if name in job.secrets or (job.is_secret(name) and len(value) >= _SHORTEST_GUESSED_SECRET):
                values.append(value)
        return cls(values)

    def mask(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value, b"***")
        return data

    def mask_text(self, text: str) -> str:
        return self.mask(os.fsencode(text)).decode(errors="replace")


def _telling_lines(value: str) -> list[str]:
    """Output is masked line by line. The braces of a JSON key file are no secret."""
    lines = [line.strip() for line in value.splitlines() if line.strip()]
    return [line for line in lines if len(line) >= _SHORTEST_GUESSED_SECRET] or lines


def without_login(text: str) -> str:
    return _LOGIN.sub("", text)


def redact(text: str, secrets: Secrets, declared: Any = "") -> str:
    """`declared` holds the URLs in play, whose passwords a program may print on their own."""
    parts = [login.split(":", 1) for login in _LOGIN.findall(str(declared))]
    tokens = [part[-1] for part in parts if part[1:] or len(part[0]) >= _SHORTEST_TOKEN]
    text = _QUERY.sub(r"\1", without_login(text))
    return secrets.mask_text(Secrets([*tokens, *map(unquote, tokens)]).mask_text(text))
