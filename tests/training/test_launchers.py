"""What each launcher's environment makes of JAX's own start-up, up to the point where it would open a connection."""

import importlib.util
import os
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax._src import distributed

import transformer_jax as tj
from transformer_jax.parallel import hosts


class Joined(NamedTuple):
    coordinator: str
    processes: int
    process_id: int
    gpus: str  # as JAX will number them


class Connecting(BaseException):
    """Ends JAX's start-up."""


@pytest.fixture
def join(monkeypatch):
    """What `hosts.join` would connect as, in an environment with no optional package. None if it works alone."""
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)

    def join(environment, *arguments):
        state = distributed.State()
        options = {}
        with (
            mock.patch.object(os, "environ", {name: str(value) for name, value in environment.items()}),
            mock.patch.object(jax.distributed, "initialize", state.initialize),
            mock.patch.object(distributed, "_jax") as runtime,
            mock.patch.object(distributed.config, "update", options.__setitem__),
            mock.patch.object(jax.config, "update"),
        ):
            runtime.get_distributed_runtime_client.side_effect = Connecting
            try:
                return hosts.join(*arguments)
            except Connecting:
                gpus = options.get("jax_cuda_visible_devices", "all")
                return Joined(state.coordinator_address, state.num_processes, state.process_id, gpus)

    return join


def gpus(count):
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


def srun(tasks, per_node, local_id=0):
    """A task on the last of two nodes."""
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NODELIST": "node[07-08]", "SLURM_STEP_TASKS_PER_NODE": per_node}
    task = {"SLURM_PROCID": tasks - 1, "SLURM_NODEID": 1, "SLURM_LOCALID": local_id}
    return {"SLURM_JOB_ID": 5, "SLURM_NTASKS": tasks} | step | task


PLACE = {"SIZE": 4, "RANK": 3, "LOCAL_SIZE": 2, "LOCAL_RANK": 1}
OPEN_MPI_5 = {f"OMPI_COMM_WORLD_{name}": value for name, value in PLACE.items()}
OPEN_MPI_4 = OPEN_MPI_5 | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:5000"}
MPICH = {"PMI_SIZE": 4, "PMI_RANK": 3, "MPI_LOCALNRANKS": 2, "MPI_LOCALRANKID": 1}
KUBEFLOW = {"WORLD_SIZE": 4, "RANK": 3, "MASTER_ADDR": "first", "MASTER_PORT": 70}
TORCHRUN = KUBEFLOW | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
INDEXED_JOB = POD | {"JOB_COMPLETION_INDEX": 3}
ADDRESS = {"JAX_COORDINATOR_ADDRESS": "first:70"}


@pytest.mark.parametrize(
    ("environment", "own"),
    [
        (srun(2, "1(x2)") | gpus(8), "all"),
        (srun(16, "8(x2)", 7) | gpus(8), "7"),
        (srun(4, "2(x2)", 1) | gpus(8), "4,5,6,7"),
        (srun(10, "8,2", 1) | gpus(4), "2,3"),
        (srun(16, "8(x2)", 7) | gpus(1) | {"SLURM_GPUS_PER_TASK": 1}, "all"),
        (srun(4, "2(x2)", 1) | gpus(2) | {"SLURM_STEP_GPUS": "2,3", "SLURM_GPUS_PER_TASK": "h100:2"}, "all"),
        (srun(4, "2(x2)", 1) | gpus(4) | {"SLURM_STEP_GPUS": "4,5,6,7", "SLURM_GPUS_ON_NODE": 8}, "all"),
        (srun(4, "2(x2)", 1) | gpus(4) | {"SLURM_STEP_GPUS": "0,1,2,3", "SLURM_GPUS_ON_NODE": 4}, "2,3"),
        (srun(8, "4(x2)", 3) | gpus(4) | {"SLURM_GPUS_PER_TASK": 1, "SLURM_GPU_BIND": "none"}, "3"),
        (srun(4, "2(x2)", 1) | gpus(8) | {"JAX_LOCAL_DEVICE_IDS": "0,7"}, "0,7"),
    ],
)
def test_slurms_tasks_use_every_gpu_that_they_can_see_once(join, environment, own):
    tasks = environment["SLURM_NTASKS"]
    assert join(environment) == Joined("node07:61445", tasks, tasks - 1, own)


@pytest.mark.parametrize(
    ("environment", "arguments", "coordinator", "own"),
    [
        (OPEN_MPI_4, (), "127.0.0.1:61441", "2,3"),
        (OPEN_MPI_5 | srun(2, "1(x2)"), ("first:70",), "first:70", "2,3"),
        (MPICH | ADDRESS, (), "first:70", "2,3"),
        (TORCHRUN | srun(2, "1(x2)") | {"SLURM_STEP_GPUS": "0,1,2,3", "SLURM_GPUS_PER_TASK": 4}, (), "first:71", "2,3"),
        (KUBEFLOW | POD, (), "first:70", "all"),
        (INDEXED_JOB, ("first:70", 4), "first:70", "all"),
        (ADDRESS, (None, 4, 3), "first:70", "all"),
    ],
)
def test_other_launchers_join(join, environment, arguments, coordinator, own):
    assert join(environment | gpus(4), *arguments) == Joined(coordinator, 4, 3, own)


@pytest.mark.parametrize(
    "environment",
    [
        {},
        POD,
        {"SLURM_JOB_ID": 1, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "WORLD_SIZE": 8},  # a batch script, with no srun
        srun(1, "1") | ADDRESS,
        OPEN_MPI_5 | {"OMPI_COMM_WORLD_SIZE": 1},
        INDEXED_JOB | {"TPU_WORKER_HOSTNAMES": "localhost"},
        MPICH | {"TRANSFORMER_JAX_ALONE": 1},
    ],
)
def test_one_process_is_no_cluster(join, environment):
    assert join(environment) is None


@pytest.mark.parametrize(
    ("environment", "advice"),
    [
        (OPEN_MPI_5, "Open MPI started this process. Give --coordinator HOST:PORT, or install mpi4py"),
        (MPICH, "MPICH started"),
        (INDEXED_JOB, "Give --coordinator HOST:PORT and --num-processes, or install jax[k8s]"),
        (ADDRESS, "Give --num-processes and --process-id"),
        ({"PMI_SIZE": 2, "PMI_RANK": 0}, "a launcher that sets PMI_SIZE"),
        (POD | {"LWS_GROUP_SIZE": 2}, "LWS_GROUP_SIZE"),
        ({"WORLD_SIZE": 2, "RANK": 0}, "Give --coordinator HOST:PORT."),
    ],
)
def test_hosts_that_would_each_train_alone_are_refused(join, environment, advice):
    with pytest.raises(tj.InputError, match="each host would train alone") as refusal:
        join(environment)
    assert advice in str(refusal.value)
    assert join(environment, None, 1) is None


@pytest.mark.parametrize("arguments", [("first", 2, 0), ("first:70", 2, 2), ("first:70", 2, -1), ("first:70", 1, 1)])
def test_a_wrong_place_is_refused(join, arguments):
    with pytest.raises(tj.InputError, match=r"HOST:PORT|from 0 to below"):
        join({}, *arguments)


@pytest.mark.parametrize("environment", [{"TPU_WORKER_HOSTNAMES": "a,b"}, {"MEGASCALE_NUM_SLICES": "2"}])
def test_jax_is_left_to_work_out_a_tpu_pod(monkeypatch, environment):
    monkeypatch.setattr(os, "environ", environment)
    with mock.patch.object(jax.distributed, "initialize") as initialize, mock.patch.object(jax.config, "update"):
        hosts.join()
    initialize.assert_called_once_with(None, None, None, local_device_ids=[], cluster_detection_method=None)


def test_processes_whose_devices_do_not_connect_are_refused(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    with mock.patch.object(jax.config, "update"), pytest.raises(tj.InputError, match="would not train together"):
        hosts.join("127.0.0.1:70", 2, 0)


def test_python_must_join_before_it_trains(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(tj.InputError, match=r"Slurm started.*jax\.distributed\.initialize"):
        tj.train("demo", tmp_path / "run")
