"""`{name}` in a suite. A value is put in once, as text, and is never read again as a template."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from benchfleet.model.errors import BadInput

# Other braces, such as JSON's and a shell's ${NAME}, are left as they are.
_PLACEHOLDER = re.compile(r"\{(\{+[A-Za-z_]\w*\}+)\}|(?<!\$)\{([A-Za-z_]\w*)\}")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash"}


class Template(str):
    """Text that the suite's author wrote, whose own placeholders are filled in."""


def as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def escape(text: str) -> str:
    """The template that fills in as this very text."""
    return _PLACEHOLDER.sub(lambda match: f"{{{match[0]}}}", text)


def names_in(block: Any) -> Iterator[str]:
    """The placeholders anywhere in text, lists and mappings' values."""
    if isinstance(block, str):
        yield from (match[2] for match in _PLACEHOLDER.finditer(block) if match[2])
    elif isinstance(block, Mapping | list):
        for item in block.values() if isinstance(block, Mapping) else block:
            yield from names_in(item)


def sole_name(text: object) -> str | None:
    """The placeholder's name, where the text is nothing else."""
    match = _PLACEHOLDER.fullmatch(text) if isinstance(text, str) else None
    return match[2] if match else None


def fill(text: str, values: Mapping[str, Any]) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        value = values[match[2]]
        if isinstance(value, list):
            raise BadInput(f"{match[0]} is a list; it can only stand alone, as a whole item of a command")
        return fill(value, values) if isinstance(value, Template) else as_text(value)

    return _PLACEHOLDER.sub(replacement, text)


def fill_value(field: Any, values: Mapping[str, Any]) -> Any:
    """Like `fill`, but a field that is only a placeholder keeps its value's type."""
    if name := sole_name(field):
        value = values[name]
        return fill_value(str(value), values) if isinstance(value, Template) else value
    return fill(field, values) if isinstance(field, str) else field


def fill_command(command: Sequence[str], values: Mapping[str, Any], check_shell: bool = True) -> list[str]:
    """Each item gives one argument, but for a placeholder that picks one of the author's lists."""
    templates = list(_splice(command, values))
    arguments = [fill(template, values) for template in templates]
    for position in _shell_scripts(arguments) if check_shell else ():
        for name in names_in(templates[position]):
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


def _shell_scripts(arguments: Sequence[str]) -> Iterator[int]:
    after_shell = False
    for position, argument in enumerate(arguments[:-1]):
        if PurePath(argument).name in _SHELLS:
            after_shell = True
        elif after_shell and re.fullmatch(r"-[a-z]*c[a-z]*", argument):
            after_shell = False
            yield position + 1
