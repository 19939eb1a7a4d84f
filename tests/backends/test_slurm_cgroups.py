"""A real Slurm that confines each job to its cores and memory, as most clusters do."""

import shutil
from pathlib import Path

import pytest

from benchfleet.trial.spec import NodeRequest
from tests.backends.site import ON_CLUSTERS, PoolSite
from tests.servers.clusters import Slurm
from tests.servers.needs import program

pytestmark = ON_CLUSTERS
NO_TUNING = {"tuning": {}, "cooldown": {"fixed_s": 0}}
MIB = 2**20


@pytest.fixture(scope="module")
def cluster(server_folder):
    with Slurm(server_folder(), has_cgroups=True) as slurm:
        yield slurm


@pytest.fixture
def site(tmp_path, control_home, cluster):
    return PoolSite(tmp_path, control_home, cluster, cluster.entry)


@pytest.fixture(scope="module")
def open_mpi(cluster):
    """The keys of a job in which $RANK is a rank's command. Any user can read this copy."""
    installed = Path(program("mpirun")).resolve().parents[1]
    prefix = shutil.copytree(installed, cluster.folder / "openmpi", symlinks=True)
    script = shutil.copy(Path(__file__).with_name("mpi_job.py"), prefix)
    env = {"OPAL_PREFIX": str(prefix), "RANK": f"{cluster.python} {script} {prefix}/lib/libmpi.so"}
    env |= {"PATH": f"{prefix}/bin:{cluster.folder}/login/bin:/usr/bin:/bin"}
    # The nodes have only loopback, which Open MPI passes over unless it is named.
    env |= {f"OMPI_MCA_{part}_tcp_if_include": "lo" for part in ("oob", "btl")}
    return {"env": env | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}, "timeout_s": 120}


def measure(site, driver):
    measured = driver.measurement(site.take(driver, "measure"))
    site.take(driver, "restore")
    output = site.file(measured, "output.log").decode()
    assert measured.status == "succeeded", output
    return measured, output.splitlines()


def ranks(lines):
    return sorted(line.removeprefix("rank on ") for line in lines if line.startswith("rank on "))


def test_open_mpi_starts_ranks_on_each_of_the_trials_nodes_and_on_no_other(site, open_mpi):
    across = site.trial(
        'if [ "$SLURM_NODEID" = 0 ]; then mpirun -N 1 $RANK; fi', suite=NO_TUNING, nodes=2, **open_mpi
    )
    assert ranks(measure(site, across)[1]) == ["n1 of 2", "n2 of 2"]

    # As when a matrix has both one node and two, the allocation is wider than the trial.
    narrow = site.trial("mpirun -np 2 --map-by node $RANK && $RANK", suite=NO_TUNING, **open_mpi)
    narrow.spec.request = NodeRequest(nodes=2, gpus=0)
    assert ranks(measure(site, narrow)[1]) == ["n1 of 1", "n1 of 2", "n1 of 2"]


def test_a_trial_that_is_its_allocations_first_is_warmed_up_on_all_its_nodes(site):
    driver = site.trial('hostname >> "$1/diary"', suite=NO_TUNING, nodes=2)
    driver.spec.suite = driver.spec.suite.model_copy(update={"warmup_trials": 1})
    site.take(driver, "provision")
    assert site.starts() == 2
    measure(site, driver)
    assert sorted((site.shared / "diary").read_text().split()) == ["n1", "n1", "n2", "n2"]


def test_a_job_on_a_shared_node_gets_and_records_the_share_of_its_gpus(site):
    def share(gpus):
        driver = site.trial("nproc", {"slurm": {"exclusive": False}}, NO_TUNING)
        driver.spec.request = NodeRequest(gpus=gpus)
        measured, [seen_cpus] = measure(site, driver)
        assert "fair_share_2" in measured.corrections
        return int(seen_cpus), measured.cpu_count, measured.memory_bytes / MIB

    assert [share(1), share(2)] == [(1, 1, 1800), (2, 2, 3600)]


def test_cpus_per_task_does_not_confine_a_job_that_has_its_whole_node(site):
    """Slurm 22.05 takes from SRUN_CPUS_PER_TASK what 23.11 takes from SLURM_CPUS_PER_TASK."""
    options = ["--cpus-per-task=1", "--export=ALL,SRUN_CPUS_PER_TASK=1"]
    driver = site.trial('nproc; echo "$SLURM_CPUS_PER_TASK"', {"slurm": {"options": options}}, NO_TUNING)
    measured, said = measure(site, driver)
    assert (said, measured.cpu_count, measured.memory_bytes) == (["2", "1"], 2, 4000 * MIB)
