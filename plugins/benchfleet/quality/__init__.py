"""Verdicts, from Great Expectations suites."""
