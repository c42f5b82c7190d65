"""Several hosts: joining them, and the few things they must agree on."""

import os
import threading
import zlib
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer_jax.errors import InputError, first_line

T = TypeVar("T")
POLL_SECONDS = 0.5


def detect_cluster() -> str | None:
    """The launcher of this process, found without asking the network. One task is no cluster."""
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        return "ompi"
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return "slurm"
    if "," in os.environ.get("TPU_WORKER_HOSTNAMES", "") or int(os.environ.get("MEGASCALE_NUM_SLICES", 1)) > 1:
        return "tpu"
    # A TPU VM has nothing in its environment until JAX, on import, finds the chips and their library.
    on_tpu_vm = "TPU_ML_PLATFORM" in os.environ and "TPU_SKIP_MDS_QUERY" not in os.environ
    return "tpu" if on_tpu_vm and "tpu" in (jax.config.jax_platforms or "") else None


def join(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Joins the other hosts. Call it before anything touches a device. A plain local run looks for no cluster."""
    cluster = detect_cluster()
    if coordinator and processes is not None and process_id is not None:
        if not 0 <= process_id < processes or not coordinator.rpartition(":")[2].isdecimal():
            raise InputError("--coordinator must be HOST:PORT, and --process-id from 0 to below --num-processes")
        cluster = "deactivate"
    elif cluster is None:
        if (coordinator, processes, process_id) == (None, None, None):
            return
        raise InputError("outside Slurm, Open MPI and Cloud TPU, give --coordinator, --num-processes and --process-id")
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    method = None if cluster == "tpu" else cluster  # JAX tells the kinds of TPU cluster apart
    try:
        jax.distributed.initialize(coordinator, processes, process_id, cluster_detection_method=method)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"cannot join the other hosts: {first_line(error)}") from None


def is_leader() -> bool:
    """Whether this is the first host, which alone writes a run's files and reports."""
    return jax.process_index() == 0


def on_all(work: Callable[[], T]) -> T:
    """Runs `work` on every host at once, and waits for them all. An error on any stops them all."""
    return _run_and_wait(work, "another host")


def on_leader(work: Callable[[], T]) -> T | None:
    """Runs `work` on the first host while the others wait, and get None. An error stops them all."""
    return _run_and_wait(work if is_leader() else _nothing, "the first host")


def ask_leader(question: Callable[[], bool]) -> bool:
    """The first host's answer, on every host."""
    return bool(maximum(int(bool(on_leader(question)))))


def leader_first(work: Callable[[], T]) -> T:
    """Runs `work` on the first host and then on the others, which find its files ready. An error stops them all."""
    on_first: Any = on_leader(work)
    on_others = on_all(_nothing if is_leader() else work)
    return on_first if is_leader() else on_others


def _nothing() -> Any:
    return None


def _run_and_wait(work: Callable[[], T], culprit: str) -> T:
    """Runs this host's `work`, and waits for every other's. `culprit` names the host whose work may fail."""
    if jax.process_count() == 1:
        return work()
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's thread would hold up Ctrl-C until the work is done
    while True:  # the hosts keep meeting, as one long wait for each other would time out
        is_done = bool(futures.wait([future], timeout=POLL_SECONDS).done)
        has_failed = is_done and future.exception() is not None
        hosts_working, hosts_failed = total(np.array([not is_done, has_failed], np.int32))
        if not hosts_working:
            break
    if hosts_failed and not has_failed:
        raise InputError(f"{culprit} stopped with an error")
    return future.result()


def require_same(what: str, value: object) -> None:
    """Refuses a value that differs among the hosts, which would make them wait for each other for ever."""
    checksums = _from_every_host(np.uint32(zlib.crc32(repr(value).encode())))
    if len(set(checksums)) > 1:
        raise InputError(f"the hosts differ in their {what}: give all the same command and one shared --workdir")


def total(values: np.ndarray) -> np.ndarray:
    """The sum over the hosts."""
    return _from_every_host(values).sum(axis=0)


def maximum(value: int) -> int:
    """The largest of the hosts' values."""
    return int(_from_every_host(np.int32(value)).max())


def _from_every_host(value: np.ndarray | np.generic) -> np.ndarray:
    """The hosts' values, stacked along a new first axis."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return np.asarray(multihost_utils.process_allgather(value))
