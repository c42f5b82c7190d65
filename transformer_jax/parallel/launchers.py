"""What started this process, and its place in the job, as its environment tells without asking the network."""

import dataclasses
import importlib.util
import logging
import os
import re
from pathlib import Path

import jax

from transformer_jax.errors import InputError

log = logging.getLogger(__name__)

ALONE = "TRANSFORMER_JAX_ALONE"  # makes each process a job of its own, as in a sweep
NO_METHOD = "deactivate"
# Each gives the size of a job under a launcher that we cannot join unaided.
OTHER_SIZES = ("PMI_SIZE", "MV2_COMM_WORLD_SIZE", "LWS_GROUP_SIZE", "AWS_BATCH_JOB_NUM_NODES", "SKYPILOT_NUM_NODES")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """A process's place in its job. What is none must come from JAX's `method` or from the user."""

    name: str  # for messages
    processes: int | None = None
    process_id: int | None = None
    local_processes: int | None = 1  # on this machine
    local_id: int = 0
    has_own_gpus: bool = False  # it sees only those that the launcher has bound to it
    coordinator: str | None = None
    method: str | None = NO_METHOD  # JAX's `cluster_detection_method`; with none, it tries all that it knows
    package: str = ""  # what would give JAX a method, where it has none
    may_be_one_host: bool = False  # it is no sign of a cluster in itself


def detect() -> Launch | None:
    """The launch that this process is part of, if any. One with `processes == 1` is no cluster."""
    if os.environ.get(ALONE):
        return Launch(name=ALONE, processes=1)
    # The innermost comes first: mpirun and torchrun may run under srun, and inherit its variables.
    finders = _torchrun, _open_mpi, _mpich, _slurm, _tpu, _rank_and_size, _other
    found = [launch for find in finders if (launch := find())]
    several = [launch for launch in found if launch.processes != 1]
    return next(iter(several or found), None) or _kubernetes()


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text and not text.isdecimal():
        raise InputError(f"the environment's {variable} must be a whole number, not {text!r}")
    return int(text) if text else None


def _mpi_method() -> str:
    return "mpi4py" if importlib.util.find_spec("mpi4py") else NO_METHOD


def _open_mpi() -> Launch | None:
    if not (processes := _number("OMPI_COMM_WORLD_SIZE")):
        return None
    return Launch(
        name="Open MPI",
        processes=processes,
        process_id=_number("OMPI_COMM_WORLD_RANK"),
        local_processes=_number("OMPI_COMM_WORLD_LOCAL_SIZE"),
        local_id=_number("OMPI_COMM_WORLD_LOCAL_RANK") or 0,
        method="ompi" if "OMPI_MCA_orte_hnp_uri" in os.environ else _mpi_method(),  # version 5 names no address
        package="mpi4py",
    )


def _mpich() -> Launch | None:
    """Hydra, the launcher of MPICH and Intel MPI. Others set PMI_SIZE too."""
    if not (local_processes := _number("MPI_LOCALNRANKS")):
        return None
    return Launch(
        name="MPICH",
        processes=_number("PMI_SIZE"),
        process_id=_number("PMI_RANK"),
        local_processes=local_processes,
        local_id=_number("MPI_LOCALRANKID") or 0,
        method=_mpi_method(),
        package="mpi4py",
    )


def _slurm() -> Launch | None:
    """srun. A batch script's own process has the allocation's variables, but none of a step."""
    if not (processes := _number("SLURM_STEP_NUM_TASKS")):
        return None
    tasks_by_node = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        tasks_by_node += [int(tasks)] * int(nodes or 1)  # "8(x2),4" is 8, 8 and 4
    node = _number("SLURM_NODEID") or 0
    return Launch(
        name="Slurm",
        processes=processes,
        process_id=_number("SLURM_PROCID"),
        local_processes=tasks_by_node[node] if node < len(tasks_by_node) else None,
        local_id=_number("SLURM_LOCALID") or 0,
        has_own_gpus=_slurm_binds_gpus(),
        method="slurm",
    )


def _slurm_binds_gpus() -> bool:
    """Whether each task has GPUs of its own, as under `--gpus-per-task`. Only sbatch exports that option itself."""
    if not (listed := os.environ.get("SLURM_STEP_GPUS")):
        return False
    own = len(listed.split(","))
    per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # "2" or "h100:2"
    return own < (_number("SLURM_GPUS_ON_NODE") or 0) or per_task == str(own)


def _tpu() -> Launch | None:
    workers = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
    is_pod = "," in workers or (_number("MEGASCALE_NUM_SLICES") or 1) > 1
    # A TPU VM has nothing in its environment until JAX, on import, finds the chips and their library.
    can_ask = "TPU_SKIP_MDS_QUERY" not in os.environ or "TPU_PROCESS_ADDRESSES_PATH" in os.environ
    is_vm = "TPU_ML_PLATFORM" in os.environ and can_ask
    if is_pod:
        return Launch(name="Cloud TPU", method=None)
    if is_vm and "tpu" in (jax.config.jax_platforms or ""):
        return Launch(name="Cloud TPU", method=None, may_be_one_host=True)
    return Launch(name="Cloud TPU", processes=1) if workers else None


def _torchrun() -> Launch | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return _rank_and_size("torchrun", port_offset=1)  # torchrun itself listens on MASTER_PORT


def _rank_and_size(name: str = "a launcher that sets WORLD_SIZE", port_offset: int = 0) -> Launch | None:
    """PyTorch's variables, which Kubeflow and many clouds set too."""
    if not (os.environ.get("WORLD_SIZE") and os.environ.get("RANK")):
        return None
    host = os.environ.get("MASTER_ADDR")
    port = _number("MASTER_PORT")
    return Launch(
        name=name,
        processes=_number("WORLD_SIZE"),
        process_id=_number("RANK"),
        local_processes=_number("LOCAL_WORLD_SIZE") if "LOCAL_RANK" in os.environ else 1,
        local_id=_number("LOCAL_RANK") or 0,
        coordinator=f"{host}:{port + port_offset}" if host and port else None,
    )


def _other() -> Launch | None:
    for variable in OTHER_SIZES:
        if (processes := _number(variable) or 1) > 1:
            return Launch(name=f"a launcher that sets {variable}", processes=processes)
    if _number("PMIX_RANK"):  # which names no size
        return Launch(name="a launcher that sets PMIX_RANK")
    return None


def _kubernetes() -> Launch | None:
    """A pod of an Indexed Job. Only the cluster's API knows how many others there are."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ or "JOB_COMPLETION_INDEX" not in os.environ:
        return None
    return Launch(
        name="a Kubernetes Indexed Job",
        process_id=_number("JOB_COMPLETION_INDEX"),
        method=None if importlib.util.find_spec("kubernetes") else NO_METHOD,
        package="jax[k8s]",
    )


def own_gpus(launch: Launch) -> list[int]:
    """This process's share of the GPUs that it sees. An empty list is JAX's way to say all of them."""
    visible = _visible_gpus()
    if launch.local_processes == 1 or launch.has_own_gpus or visible == 1:
        return []
    if not (visible and launch.local_processes):
        return [launch.local_id]
    if visible < launch.local_processes:  # too few to share, so a script has given each process its own
        return []
    share, idle = divmod(visible, launch.local_processes)
    if idle and launch.local_id == 0:
        log.warning(f"{launch.local_processes} processes share this machine's {visible} GPUs, so {idle} stay idle.")
    return list(range(launch.local_id * share, (launch.local_id + 1) * share))


def _visible_gpus() -> int:
    """Their number, or 0 if it is unknown. Asking JAX would start its back end, after which it cannot join."""
    for variable in "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES":
        if devices := os.environ.get(variable):
            return len(devices.split(","))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
