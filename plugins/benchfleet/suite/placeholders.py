"""`{name}` in a suite. A value is put in once, as text, and is never read again as a template."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from benchfleet.errors import BadInput, suggest

BUILT_IN_PLACEHOLDERS = (
    *("trial_dir", "suite_dir", "workloads", "python", "repetition", "gpu_count"),
    *("node_rank", "node_count", "master_addr", "master_port"),
)
"""Those that a host fills in. A suite's own value of the same name wins, so adding one breaks no suite."""
# Other braces, such as JSON's and a shell's ${NAME}, are left as they are.
_PLACEHOLDER = re.compile(r"\{(\{+[A-Za-z_]\w*\}+)\}|(?<!\$)\{([A-Za-z_]\w*)\}")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash"}


class Template(str):
    """Text that the suite's author wrote, whose own placeholders are filled in."""


def as_text(value: object) -> str:
    """Returns a value as a command gets it. Truth values are `true` and `false`."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def denotes(written: object, value: object) -> bool:
    """Returns whether what a suite's author wrote stands for a value. As numbers, 1 and 1.0 are the same."""
    if isinstance(value, bool):
        return as_text(written).lower() == as_text(value)
    if isinstance(value, (int, float)):
        with suppress(ArithmeticError):
            return Decimal(as_text(written)) == Decimal(str(value))
    return as_text(written) == as_text(value)


def escape(text: str) -> str:
    """Returns the template that `fill` turns back into this very text."""
    return _PLACEHOLDER.sub(lambda match: f"{{{match[0]}}}", text)


def names_in(block: Any) -> Iterator[str]:
    """Yields the names of the placeholders in a text, or at any depth of lists and mappings' values."""
    if isinstance(block, str):
        yield from (match[2] for match in _PLACEHOLDER.finditer(block) if match[2])
    elif isinstance(block, (Mapping, list)):
        for item in block.values() if isinstance(block, Mapping) else block:
            yield from names_in(item)


def sole_name(text: object) -> str | None:
    """Returns the placeholder's name if the text is one placeholder and nothing else."""
    return _sole_name(text) if isinstance(text, str) else None


@lru_cache(maxsize=4096)
def _sole_name(text: str) -> str | None:
    match = _PLACEHOLDER.fullmatch(text)
    return match[2] if match else None


def require_placeholder(key: str, name: str, values: Mapping[str, Any]) -> None:
    """Raises an error that names the suite's `key` if the placeholder `name` has no value."""
    if name not in values:
        raise BadInput(
            f"{key}: unknown placeholder {{{name}}}; {suggest(name, values)} "
            f"(for the text itself, write {{{{{name}}}}})"
        )


def fill(text: str, values: Mapping[str, Any]) -> str:
    """Returns the text with its placeholders filled in. An unknown one raises KeyError."""

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        value = values[match[2]]
        if isinstance(value, list):
            raise BadInput(f"{match[0]} is a list; it can only stand alone, as a whole item of a command")
        return fill(value, values) if isinstance(value, Template) else as_text(value)

    return _PLACEHOLDER.sub(replacement, text) if "{" in text else str(text)


def fill_value(field: Any, values: Mapping[str, Any]) -> Any:
    """Returns a field with its placeholders filled in. A lone placeholder keeps its value's type."""
    if name := sole_name(field):
        value = values[name]
        return fill_value(str(value), values) if isinstance(value, Template) else value
    return fill(field, values) if isinstance(field, str) else field


def fill_field(key: str, field: Any, values: Mapping[str, Any]) -> Any:
    """Returns `fill_value` of a field. An unknown placeholder raises an error that names the `key`."""
    try:
        return fill_value(field, values)
    except KeyError as error:
        require_placeholder(key, error.args[0], values)
        raise


def fill_command(command: Sequence[str], values: Mapping[str, Any], check_shell: bool = True) -> list[str]:
    """Returns a command's arguments: one for each item, or several for a derived list.

    It refuses a value that would become part of a shell's script, unless `check_shell` is off.
    """
    templates = list(_splice(command, values))
    arguments = [fill(template, values) for template in templates]
    for position in _shell_scripts(arguments) if check_shell else ():
        for name in _given_values(templates[position], values):
            text = fill(f"{{{name}}}", values)
            if text and shlex.quote(text) != text:
                raise BadInput(
                    f"{{{name}}} is {text!r}, which the shell would interpret; "
                    f'pass it as an argument: [sh, -c, \'... "$1"\', sh, "{{{name}}}"]'
                )
    return arguments


def _splice(command: Sequence[str], values: Mapping[str, Any]) -> Iterator[str]:
    for item in command:
        name = sole_name(item)
        if name and isinstance(values[name], list):
            yield from _splice(values[name], values)
        else:
            yield item


def _given_values(template: str, values: Mapping[str, Any]) -> Iterator[str]:
    """Yields the placeholders that stand for anything but the author's own text."""
    for name in names_in(template):
        yield from _given_values(values[name], values) if isinstance(values[name], Template) else [name]


def _shell_scripts(arguments: Sequence[str]) -> Iterator[int]:
    """Yields the positions of shells' scripts: after `-c`, up to the first argument that is no option."""
    after_shell = after_c = False
    for position, argument in enumerate(arguments):
        if after_c:
            is_option_value = re.fullmatch(r"[-+][a-z]*[oO]", arguments[position - 1])
            if not is_option_value:
                yield position  # An option too, or a value could pose as one.
                after_shell = after_c = argument.startswith(("-", "+"))
        elif argument.rpartition("/")[2] in _SHELLS:
            after_shell = True
        elif after_shell:
            after_c = re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", argument) is not None
