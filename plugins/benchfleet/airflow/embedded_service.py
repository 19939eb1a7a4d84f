"""The `airflow` command, as the embedded Airflow runs it."""

import atexit
import gc
import sys
from importlib import import_module

_JOB_TYPES = {"scheduler": "SchedulerJob", "triggerer": "TriggererJob"}


def _end_predecessors(job_type: str) -> None:
    """Records that this service's earlier processes are gone, so that their tasks are taken over at once.

    Airflow allows for several of each, and so would wait up to five minutes for one that was killed.
    """
    import sqlalchemy as sa
    from airflow.jobs.job import Job
    from airflow.utils.session import create_session

    with create_session() as session:
        earlier = sa.update(Job).filter_by(job_type=job_type, state="running")
        session.execute(earlier.values(state="failed", end_date=Job.latest_heartbeat))


if __name__ == "__main__":
    # At Python's 700, a fifth of a service's start goes on searching its own modules for garbage.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # Nor need it search them as it exits.
    main = import_module("airflow.__main__").main
    if sys.argv[1] == "scheduler":  # Tasks are its forks.
        import_module("benchfleet.airflow.warm_control")
    if job_type := _JOB_TYPES.get(sys.argv[1]):
        _end_predecessors(job_type)
    main()
