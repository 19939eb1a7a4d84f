import json

REPORT = {
    "systeminfo": "CPU INFO\nModel name:Xeon(R) E5 @ 2.30GHz, CPU(s):4, MemTotal:1000 kB, ",
    "gpuinfo": "GPU INFO\nModel Name : Tesla K80, Attached GPUs : 2, CUDA Version : 9",
    "time": 95.5,
    "epoch_stats": [
        "epoch,elapsed,loss,acc,val_loss,val_acc\r\n",
        "0,50,0.5,0.7,0.4,0.75\r\n",
        "1,45,0.3,0.9,0.4,0.8\r\n",
    ],
    "gpu_usage": float("nan"),
}


def test_a_report_with_a_bare_nan(home, write):
    home.take("report-json", write("google-cloud-report.json", json.dumps(REPORT)))
    (row,) = home.rows()
    assert (row["host"], row["gpu_name"], row["cpu_name"]) == (
        "google-cloud",
        "Tesla K80",
        "Xeon(R) E5 @ 2.30GHz",
    )
    assert (row["gpu_count"], row["batch_size"], row["cpu_count"], row["memory_bytes"]) == (
        2,
        16,
        4,
        1_024_000,
    )
    assert (row["duration_s"], row["loss"], row["accuracy"], row["verdict"]) == (95.5, 0.3, 0.8, "trusted")
    assert "monitor" in home.reason("gpu_util_mean_pct")


def test_bad_reports_are_named_beside_a_good_one(home, write, tmp_path):
    write("a-report.json", '{\n"time": }')
    write("b-report.json", json.dumps(REPORT | {"epoch_stats": [*REPORT["epoch_stats"], "2,44\r\n"]}))
    write("c-report.json", "\ufeff" + json.dumps(REPORT))
    first, second = home.take("report-json", tmp_path).messages.problems
    assert "a-report.json" in first and "line 2" in first
    assert "b-report.json: epoch_stats, line 4" in second
    assert [row["host"] for row in home.rows()] == ["c"]
