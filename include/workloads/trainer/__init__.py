"""The built-in workloads: one loop and one data pipeline, with an engine for each framework."""
