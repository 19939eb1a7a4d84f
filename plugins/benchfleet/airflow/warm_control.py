"""Importing this loads what every task needs, as `warm_host` does for a trial's.

It is for the worker that also validates, loads and analyses.
"""

# ruff: noqa: E402, F401
import logging

logging.getLogger("great_expectations").setLevel(logging.ERROR)  # Its import logs hundreds of lines.

import benchfleet.airflow.warm_host
import benchfleet.quality.validator
import benchfleet.results.analysis
import benchfleet.results.migrate
import benchfleet.store.warehouse.load
