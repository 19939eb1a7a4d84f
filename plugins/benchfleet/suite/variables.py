"""Values that a user sets when a campaign starts, and values that follow from them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Union

from pydantic import BeforeValidator, Discriminator, Field, PositiveFloat, Tag, TypeAdapter, model_validator
from typing_extensions import Self

from benchfleet.errors import BadInput, suggest
from benchfleet.suite.base import Arguments, Config, Identifier, PositiveCount, Scalar, Text
from benchfleet.suite.placeholders import Template, as_text, denotes, fill_field, names_in

Value = Union[Scalar, list[Scalar]]
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_MAX_DERIVED_CHARACTERS = 100_000
_adapter = cache(TypeAdapter)


class Variable(Config):
    """A value that `--set` and the trigger form can change."""

    default: Value
    """Its type is the variable's type. A list makes a variable that can be a matrix axis or name GPUs."""
    choices: list[Scalar] | None = None
    """The only values allowed. They can be given in any letter case."""
    description: Text = ""
    """Shown on the trigger form."""

    @model_validator(mode="after")
    def _default_is_allowed(self) -> Self:
        self.parse(self.default)
        return self

    @property
    def item_type(self) -> type:
        """The type of its value, or of a list's items. Mixed types count as text."""
        examples = self.choices or (self.default if isinstance(self.default, list) else [self.default])
        types = {type(example) for example in examples}
        return types.pop() if len(types) == 1 else float if types == {int, float} else str

    def parse(self, given: Any) -> Value:
        """Returns the typed value of a form's JSON or a command line's text."""
        if not isinstance(self.default, list):
            return self._parse_item(given)
        if not isinstance(given, list):
            return list(map(self._parse_item, self._split(given)))
        return [self._parse_item(item) for line in given for item in self._items_of(line)]

    def _items_of(self, line: Any) -> list[Any]:
        """Splits a line of a form's list at its commas, unless it is a value as it stands."""
        is_value = line in self.choices if self.choices else self.item_type is str
        return [line] if is_value else self._split(line)

    def _split(self, given: Any) -> list[Any]:
        """Splits text at its commas, and text of numbers at its spaces too."""
        if not isinstance(given, str):
            return [given]
        return [
            *filter(
                None, map(str.strip, re.split(r"[,\s]" if self.item_type in (int, float) else ",", given))
            )
        ]

    def for_form(self, given: Any) -> Any:
        """Returns the value as the trigger form holds it, where lists and mixed choices are text."""
        value = self.parse(given)
        if isinstance(value, list):
            return [as_text(item) for item in value]
        return as_text(value) if self.item_type is str else value

    def _parse_item(self, given: Any) -> Scalar:
        try:
            value: Scalar = _adapter(self.item_type).validate_python(as_text(given))
            if isinstance(given, (list, dict)) or "\0" in str(value):
                raise ValueError
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError
        except ValueError:
            raise BadInput(f"{given!r} is not {_EXPECTED[self.item_type]}") from None
        if self.choices is None:
            return value
        for choice in self.choices:
            if choice == value or as_text(choice) == value:
                return choice
        alike = {choice for choice in self.choices if as_text(choice).casefold() == as_text(value).casefold()}
        if len(alike) == 1:
            return alike.pop()
        raise BadInput(f"{given!r} is not a choice; {suggest(as_text(given), map(as_text, self.choices))}")


DeclaredVariable = Annotated[
    Variable,
    BeforeValidator(
        lambda block: block if isinstance(block, (dict, Variable)) else {"default": block},
        json_schema_input_type=Union[Variable, Value],
    ),
]


class BatchSearch(Config):
    """The batch sizes among which a host searches for the largest that fits."""

    min: PositiveCount = 1
    """The smallest size to try."""
    max: PositiveCount = 4096
    """The largest size to try."""
    multiple_of: PositiveCount = 1
    """Only multiples of this are tried."""
    arguments: Arguments = []
    """Added to the command while searching, to make each attempt short."""

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.max // self.multiple_of * self.multiple_of < self.min:
            raise ValueError(f"no multiple of {self.multiple_of} lies between min and max; raise max")
        return self


class BatchRule(Config):
    """A batch size that only the host can work out."""

    by_gpu_memory_gib: Annotated[dict[PositiveFloat, PositiveCount], Field(min_length=1)] | None = None
    """Sizes by GiB. The entry for the most memory that the job's smallest GPU has, within 7%, is used."""
    largest_that_fits: BatchSearch | None = None
    """Searches, once a campaign, for the largest size that doesn't run out of memory."""

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.by_gpu_memory_gib is None) == (self.largest_that_fits is None):
            raise ValueError("give either by_gpu_memory_gib or largest_that_fits")
        return self


class Lookup(Config):
    """A value, or a list of arguments, picked by another value."""

    by: Identifier
    """The name of the value that chooses."""
    values: dict[Text, Derived]
    """The result for each value."""
    default: Derived | None = None
    """The result for any other value."""


def _kind(block: Any) -> str:
    if isinstance(block, dict):
        return "<rule>" if block.keys() & BatchRule.model_fields else "<lookup>"
    kinds: dict[type, str] = {Lookup: "<lookup>", BatchRule: "<rule>", list: "<list>"}
    return kinds.get(type(block), "<value>")


Derived = Annotated[
    Union[
        Annotated[Lookup, Tag("<lookup>")],
        Annotated[BatchRule, Tag("<rule>")],
        Annotated[Arguments, Tag("<list>")],
        Annotated[Scalar, Tag("<value>")],
    ],
    Discriminator(_kind),
]


def resolve_derived(derived: Derived, values: Mapping[str, Any]) -> Any:
    """Returns a derived value for one case, by following its lookups. Text comes back as a Template."""
    if not isinstance(derived, Lookup):
        return Template(derived) if isinstance(derived, str) else derived
    if derived.by not in values:
        raise BadInput(f"by: unknown value {derived.by!r}; {suggest(derived.by, values)}")
    value = fill_field("by", f"{{{derived.by}}}", values)
    picked = next((entry for key, entry in derived.values.items() if denotes(key, value)), derived.default)
    if picked is None:
        raise BadInput(f"values: nothing for {derived.by} = {as_text(value)}; add it, or a default")
    return resolve_derived(picked, values)


def names_read(derived: Derived | None) -> Iterator[str]:
    """Yields the names that a derived value reads, in any of its branches."""
    if isinstance(derived, Lookup):
        yield derived.by
        for entry in (*derived.values.values(), derived.default):
            yield from names_read(entry)
    else:
        yield from names_in(derived.model_dump() if isinstance(derived, BatchRule) else derived)


def dependency_order(derived: Mapping[str, Derived]) -> list[str]:
    """Returns the derived values' names, each after those that it reads."""
    needs = {name: [n for n in names_read(entry) if n in derived] for name, entry in derived.items()}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as circle:
        raise BadInput(f"derived: {' needs '.join(reversed(circle.args[1]))}; break the circle") from None
    # Each step can double a text, as a YAML alias can.
    lengths: dict[str, int] = {}
    for name in order:
        lengths[name] = len(str(derived[name])) + sum(lengths[needed] for needed in needs[name])
        if lengths[name] > _MAX_DERIVED_CHARACTERS:
            raise BadInput(f"derived.{name}: can exceed {_MAX_DERIVED_CHARACTERS:,} characters; nest less")
    return order
