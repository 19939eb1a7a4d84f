import shutil

import pytest

PERF = """
 Performance counter stats for 'system wide':

          1,234.50 Joules power/energy-pkg/
            200.25 Joules power/energy-ram/

       4.000000{repetition:03} seconds time elapsed
"""


@pytest.fixture
def run(write):
    def run(repetition=1, perf=PERF, watts="100.00 W\n" * 4, folder="measurements_inference"):
        write(f"{folder}/mask_rcnn_PyTorch_nvidia_smi_{repetition}.txt", watts)
        return write(f"{folder}/mask_rcnn_PyTorch_perf_{repetition}.txt", perf.format(repetition=repetition))

    return run


def test_a_run_becomes_a_trial_with_its_files(home, run):
    home.take("green-ai", run(10, watts="100.00 W\n" * 4 + "10"))
    (row,) = home.rows()
    assert (row["job"], row["repetition"], row["status"], row["verdict"]) == (
        "mask_rcnn",
        10,
        None,
        "trusted",
    )
    assert row["parameters"] == '{"framework": "PyTorch", "mode": "inference"}'
    assert (row["gpu_energy_j"], row["cpu_energy_j"], row["dram_energy_j"]) == (400, 1234.5, 200.25)
    assert "green-ai" in home.reason("throughput")
    assert home.store.children(f"imports/trials/{row['trial_id']}") == ["nvidia_smi.txt", "perf.txt"]


def test_another_locale_and_a_counter_that_the_host_lacks(home, run):
    perf = PERF.replace("1,234.50", "1.234,50").replace("200.25", "<not supported>").replace("4.0", "4,0")
    home.take("green-ai", run(perf=perf, watts="[N/A]\n" * 4))
    (row,) = home.rows()
    assert (row["cpu_energy_j"], row["dram_energy_j"], row["gpu_energy_j"]) == (1234.5, None, None)


def test_readings_at_another_rate_and_a_crash_are_suspect(home, run):
    run(1, watts="100.00 W\n" * 40)
    folder = run(2, perf="Traceback (most recent call last):\n" + PERF).parent
    assert home.take("green-ai", folder).verdicts == {"suspect": 2}
    assert home.findings() == ["job_error", "sensor_gap"]


def test_bad_files_are_named_and_join_their_campaign_once_mended(home, run):
    run(1, watts="100.00 W\nwatts\n")
    run(2, perf=PERF + PERF)
    folder = run(3).parent
    first, second = home.take("green-ai", folder).messages.problems
    assert "nvidia_smi_1.txt, line 2: 'watts'" in first
    assert "perf_2.txt, line 11: a second run" in second
    run(1), run(2)
    assert home.take("green-ai", folder).changed == 2
    assert [row["trials"] for row in home.rows("SELECT trials FROM case_summary")] == [3]


def test_a_renamed_copy_with_other_line_ends_changes_nothing(home, run, tmp_path):
    home.take("green-ai", run().parent, host="gpu-1")
    copy = shutil.copytree(run(perf=PERF.replace("\n", "\r\n")).parent, tmp_path / "copy")
    assert home.take("green-ai", copy).changed == 0
    assert len(home.store.children("imports/batches")) == 1


def test_two_runs_of_the_script_are_two_campaigns_of_one_case(home, run, tmp_path):
    run(folder="a/measurements_train")
    run(folder="b/measurements_train", perf=PERF.replace("200.25", "300.25"))
    home.take("green-ai", tmp_path)
    first, second = home.rows()
    assert first["campaign_id"] != second["campaign_id"]
    assert first["case_id"] == second["case_id"]
