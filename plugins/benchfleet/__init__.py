"""Benchmarks ML training on a fleet of GPU hosts, with Apache Airflow."""
