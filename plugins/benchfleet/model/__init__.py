"""Suites, campaigns, measurements and findings: types and their rules, with no I/O."""
