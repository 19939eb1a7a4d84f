"""Operators, the DAG factory, the plugin and the embedded Airflow."""
