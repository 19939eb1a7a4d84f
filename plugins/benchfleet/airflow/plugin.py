"""The plugin that Airflow finds by entry point."""

from airflow.plugins_manager import AirflowPlugin


class BenchfleetPlugin(AirflowPlugin):
    name = "benchfleet"
