import pytest

from benchfleet.errors import BenchfleetError
from benchfleet.trial.sensors.gpu import GpuInfo, GpuSystem
from benchfleet.trial.sensors.selection import select_gpus
from tests.fakes.replay_gpu import ReplayGpu


def system(*infos, vendor="nvidia", **options):
    return GpuSystem([ReplayGpu(info, [], float) for info in infos], vendor, **options)


THREE = system(*(GpuInfo(f"GPU-{letter * 4}", index) for index, letter in enumerate("cab")))
SLICED = system(GpuInfo("GPU-a", 0, mig_uuids=("MIG-1", "MIG-10", "MIG-2")), GpuInfo("GPU-b", 1))


@pytest.mark.parametrize(
    ("wanted", "allowed", "visible", "handed"),
    [
        (None, None, None, "GPU-cccc,GPU-aaaa,GPU-bbbb"),
        (1, None, None, "GPU-cccc"),
        ([2, 0], None, None, "GPU-bbbb,GPU-cccc"),
        (1, ["GPU-bbbb"], None, "GPU-bbbb"),
        (None, None, "GPU-bbbb, GPU-aa", "GPU-bbbb,GPU-aaaa"),
        (1, None, "1,2", "GPU-aaaa"),
        (None, None, "", ""),
        (None, None, "-1", ""),
        (None, None, "1,-1,2", "GPU-aaaa"),
        (0, None, None, ""),
    ],
)
def test_the_job_is_handed_the_uuids_of_the_cards_that_are_measured(wanted, allowed, visible, handed):
    selection = select_gpus(
        THREE, wanted, allowed, {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    )
    assert selection.env() == {"CUDA_VISIBLE_DEVICES": handed}
    assert ",".join(gpu.info.uuid for gpu in selection.gpus) == handed


@pytest.mark.parametrize(
    ("gpus", "wanted", "visible", "message"),
    [
        (THREE, 4, None, "offers 3"),
        (THREE, 1, "", "offers 0"),
        (THREE, ["GPU-"], None, "could be any of"),
        (SLICED, ["MIG-"], None, "could be any of MIG-1, MIG-10, MIG-2"),
        (THREE, [5], None, "GPU 5 is not among"),
        (system(GpuInfo("GPU-b", 1), lost_indexes=(0,)), 1, None, "GPU 0 doesn't answer"),
        (system(GpuInfo("GPU-a", 0, "slow"), GpuInfo("GPU-b", 1, "fast")), 1, "0", "ambiguous"),
    ],
)
def test_a_request_that_cannot_be_met_exactly_is_refused(gpus, wanted, visible, message):
    with pytest.raises(BenchfleetError, match=message):
        select_gpus(gpus, wanted, None, {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})


def test_amd_has_its_own_variable():
    assert select_gpus(system(GpuInfo("GPU-a", 0), vendor="amd"), 1, None, {}).env() == {
        "ROCR_VISIBLE_DEVICES": "GPU-a"
    }


@pytest.mark.parametrize(
    ("wanted", "allowed", "handed"),
    [
        (["MIG-1"], None, "MIG-1"),
        (1, None, "MIG-1"),
        ([0], ["MIG-2"], "MIG-2"),
        ([0], None, "MIG-1,MIG-10,MIG-2"),
    ],
)
def test_a_job_gets_only_the_slices_that_it_asked_for(wanted, allowed, handed):
    assert select_gpus(SLICED, wanted, allowed, {}).env() == {"CUDA_VISIBLE_DEVICES": handed}
