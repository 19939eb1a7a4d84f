"""Values that a user sets when a campaign starts, and values that follow from them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, TypeAdapter, model_validator

from benchfleet.model.base import Arguments, Config, Identifier, PositiveCount, Scalar, Text
from benchfleet.model.errors import BadInput, suggest
from benchfleet.model.placeholders import Template, as_text

Value = Scalar | list[Scalar]
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Variable(Config):
    default: Value
    """Its type is the variable's type. A list makes a variable that can be a matrix axis or name GPUs."""
    choices: list[Scalar] | None = None
    description: str = ""

    @model_validator(mode="after")
    def _default_is_allowed(self) -> Self:
        self.parse(self.default)
        return self

    @property
    def item_type(self) -> type:
        examples = self.choices or (self.default if isinstance(self.default, list) else [self.default])
        types = {type(example) for example in examples}
        return types.pop() if len(types) == 1 else float if types == {int, float} else str

    def parse(self, given: Any) -> Value:
        """The typed value, from a form's JSON or a command line's text."""
        if not isinstance(self.default, list):
            return self._parse_item(given)
        items = [item.strip() for item in given.split(",") if item] if isinstance(given, str) else given
        return [self._parse_item(item) for item in (items if isinstance(items, list) else [items])]

    def for_form(self, given: Any) -> Any:
        """The value as the trigger form holds it: lists, and choices of mixed types, are text there."""
        value = self.parse(given)
        if isinstance(value, list):
            return [as_text(item) for item in value]
        return as_text(value) if self.item_type is str else value

    def _parse_item(self, given: Any) -> Scalar:
        try:
            value: Scalar = TypeAdapter(self.item_type).validate_python(as_text(given))
            if isinstance(given, list | dict) or "\0" in str(value):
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
        raise BadInput(f"{given!r} is not a choice; {suggest(as_text(given), map(as_text, self.choices))}")


DeclaredVariable = Annotated[
    Variable,
    BeforeValidator(
        lambda block: block if isinstance(block, dict | Variable) else {"default": block},
        json_schema_input_type=Variable | Value,
    ),
]


class BatchSearch(Config):
    min: PositiveCount = 1
    max: PositiveCount = 4096
    multiple_of: PositiveCount = 1
    arguments: Arguments = []
    """Added to the command while searching, to make each attempt short."""


class BatchRule(Config):
    """A batch size that only the host can work out."""

    by_gpu_memory_gib: Annotated[dict[PositiveFloat, PositiveCount], Field(min_length=1)] | None = None
    """The entry for the most memory that the job's smallest GPU has."""
    largest_that_fits: BatchSearch | None = None

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.by_gpu_memory_gib is None) == (self.largest_that_fits is None):
            raise ValueError("give either by_gpu_memory_gib or largest_that_fits")
        return self


class Lookup(Config):
    """A value, or a list of arguments, picked by another value."""

    by: Identifier
    values: dict[Text, Lookup | BatchRule | Arguments | Scalar]
    default: Lookup | BatchRule | Arguments | Scalar | None = None

    def pick(self, known: Mapping[str, Any]) -> Any:
        if self.by not in known:
            raise BadInput(f"by: unknown value {self.by!r}; {suggest(self.by, known)}")
        key = as_text(known[self.by])
        picked = self.values.get(key, self.default)
        if picked is None:
            raise BadInput(f"values: nothing for {self.by} = {key}; add it, or a default")
        if isinstance(picked, Lookup):
            return picked.pick(known)
        return Template(picked) if isinstance(picked, str) else picked

    def keys_read(self) -> set[str]:
        nested = [pick for pick in (*self.values.values(), self.default) if isinstance(pick, Lookup)]
        return {self.by}.union(*(lookup.keys_read() for lookup in nested))
