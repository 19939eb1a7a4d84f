"""Prints include/suite.schema.json, which gives editors completion for suites."""

import json

from benchfleet.suite.suite import Suite


def suite_schema() -> str:
    """Returns the JSON Schema of a suite's file."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Suite.model_json_schema()
    return json.dumps(schema, indent=1)


if __name__ == "__main__":
    print(suite_schema())
