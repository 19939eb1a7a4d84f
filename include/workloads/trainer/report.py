"""The JSON lines of docs/your-own-model.md, and MLPerf's log."""

import json
import time
from pathlib import Path


class Reporter:
    """Only the leading process writes, on behalf of all."""

    def __init__(self, leader: bool, mlperf_log: Path | None) -> None:
        self._leader = leader
        self._mlperf_log = mlperf_log if leader else None
        if self._mlperf_log:
            self._mlperf_log.write_text("")

    def line(self, **fields: object) -> None:
        if self._leader:
            print(json.dumps({"monotonic_s": time.monotonic(), **fields}, allow_nan=False), flush=True)

    def mlperf(self, key: str, value: object = None, **metadata: object) -> None:
        if not self._mlperf_log:
            return
        edge = key.rpartition("_")[2]
        event = {
            "namespace": "",
            "time_ms": time.time_ns() // 1_000_000,
            "event_type": {"start": "INTERVAL_START", "stop": "INTERVAL_END"}.get(edge, "POINT_IN_TIME"),
            "key": key,
            "value": value,
            "metadata": metadata,
        }
        with self._mlperf_log.open("a") as log:
            log.write(f":::MLLOG {json.dumps(event)}\n")
