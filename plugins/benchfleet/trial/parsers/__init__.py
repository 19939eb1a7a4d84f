"""Parsers, which turn a job's output into events: one file for each log format."""
