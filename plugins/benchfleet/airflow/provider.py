"""What `airflow providers list` shows."""

from typing import Any


def provider_info() -> dict[str, Any]:
    """Returns benchfleet's description as an Airflow provider."""
    return {
        "package-name": "benchfleet",
        "name": "benchfleet",
        "description": "Benchmarks ML training on a fleet of GPU hosts.",
        "operators": [{"integration-name": "benchfleet", "python-modules": ["benchfleet.airflow.operators"]}],
    }
