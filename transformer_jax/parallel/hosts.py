"""Several hosts: joining them, and the few things they must agree on."""

import dataclasses
import os
import threading
import zlib
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer_jax import cancelling
from transformer_jax.errors import InputError, first_line
from transformer_jax.parallel import launchers
from transformer_jax.parallel.launchers import Launch

T = TypeVar("T")
POLL_SECONDS = 0.5
OPTIONS = {"coordinator": "--coordinator HOST:PORT", "processes": "--num-processes", "process_id": "--process-id"}


def join(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Joins the other hosts. Call it before anything touches a device. A plain local run looks for no cluster.

    The arguments override, or complete, what the launcher says.
    """
    launch = _launch_with(coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"), processes, process_id)
    if launch is None:
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    try:
        jax.distributed.initialize(
            launch.coordinator,
            launch.processes,
            launch.process_id,
            local_device_ids=None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else launchers.own_gpus(launch),
            cluster_detection_method=launch.method,
        )
    except (RuntimeError, ValueError, OSError, ImportError) as error:  # mpi4py may lack its MPI library
        raise InputError(f"cannot join the other hosts: {first_line(error)}") from None
    if launch.processes and jax.process_count() != launch.processes:
        raise InputError(
            f"{launch.processes} processes have met, but the {jax.default_backend()} devices of only "
            f"{jax.process_count()} are connected, so they would not train together. On TPUs, use one slice, or a "
            "multislice job."
        )


def _launch_with(coordinator: str | None, processes: int | None, process_id: int | None) -> Launch | None:
    """The launcher's account of this process, with what the user has given. None if it is to work alone."""
    given: dict[str, Any] = {"coordinator": coordinator, "processes": processes, "process_id": process_id}
    given = {name: value for name, value in given.items() if value is not None}
    detected = launchers.detect()
    if not (detected or given):
        return None
    launch = dataclasses.replace(detected or Launch(name=""), **given)

    if process_id is not None and not 0 <= process_id < (launch.processes or process_id + 1):
        raise InputError(f"--process-id must be from 0 to below the number of processes, not {process_id}")
    if launch.processes == 1:
        return None
    if launch.coordinator and not launch.coordinator.rpartition(":")[2].isdecimal():
        raise InputError(f"--coordinator, or JAX_COORDINATOR_ADDRESS, must be HOST:PORT, not {launch.coordinator}")

    missing = [option for name, option in OPTIONS.items() if getattr(launch, name) is None]
    if not missing:
        return dataclasses.replace(launch, method=launchers.NO_METHOD)
    if launch.method != launchers.NO_METHOD:
        return launch
    cause = f"{launch.name} started this process" if detected else "there is no launcher that says who the others are"
    package = f", or install {launch.package}" if launch.package else ""
    raise InputError(
        f"each host would train alone: {cause}. Give {' and '.join(missing)}{package}. "
        "If it is meant to be a job of its own, give --num-processes 1."
    )


def require_joined() -> None:
    """Refuses to train in one of several processes that a Python program has not joined."""
    launch = None if jax.distributed.is_initialized() else launchers.detect()
    if launch and launch.processes != 1 and jax.process_count() == 1 and not launch.may_be_one_host:
        raise InputError(
            f"each host would train alone: {launch.name} started this process. Call jax.distributed.initialize() "
            f"first, or set {launchers.ALONE}=1 if it is meant to be a job of its own."
        )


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


def leader_first(work: Callable[[], T], between: Callable[[T | None], None] | None = None) -> T:
    """Runs `work` on the first host and then on the others, which find its files ready. An error stops them all.

    All hosts run `between` the two turns. It is given the first host's result there, and None on the others.
    """
    on_first: Any = on_leader(work)
    if between:
        between(on_first)
    on_others = on_all(_nothing if is_leader() else work)
    return on_first if is_leader() else on_others


def _nothing() -> Any:
    return None


def _run_and_wait(work: Callable[[], T], culprit: str) -> T:
    """Runs this host's `work`, and waits for every other's. `culprit` names the host whose work may fail.

    The hosts are not in lockstep during it, so a request to cancel is looked for here, and handed on to the work.
    """
    if jax.process_count() == 1:
        return work()
    future: futures.Future[T] = futures.Future()
    is_cancelled = threading.Event()

    def run() -> None:
        try:
            with cancelling.when(is_cancelled.is_set):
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
        if cancelling.is_requested():
            is_cancelled.set()
    if is_cancelled.is_set():
        raise cancelling.CancelledError
    if hosts_failed and not has_failed:
        raise InputError(f"{culprit} stopped with an error")
    return future.result()


def require_same(what: str, value: object, advice: str) -> None:
    """Refuses a value that differs among the hosts, which would make them wait for each other for ever."""
    checksums = _from_every_host(np.uint32(zlib.crc32(repr(value).encode())))
    if len(set(checksums)) > 1:
        raise InputError(f"the hosts differ in their {what}: {advice}")


def total(values: np.ndarray) -> np.ndarray:
    """The sum over the hosts."""
    return _from_every_host(values).sum(axis=0)


def maximum(value: int) -> int:
    """The largest of the hosts' values."""
    return int(_from_every_host(np.int32(value)).max())


def from_leader(content: bytes) -> bytes:
    """The first host's bytes, on every host."""
    size = maximum(len(content) if is_leader() else 0)
    if size == 0:
        return b""
    array = np.frombuffer(content, np.uint8) if is_leader() else np.zeros(size, np.uint8)
    return np.asarray(multihost_utils.broadcast_one_to_all(array), np.uint8).tobytes()


def _from_every_host(value: np.ndarray | np.generic) -> np.ndarray:
    """The hosts' values, stacked along a new first axis."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return np.asarray(multihost_utils.process_allgather(value))
