"""Several hosts: joining them, and the few things they must agree on."""

import contextlib
import os
import signal
import threading
import types
import zlib
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import InputError, first_line

T = TypeVar("T")
FAILED = 255  # in place of a signal's number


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
    """Call before anything touches a device. A plain local run looks for no cluster."""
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
    return jax.process_index() == 0


def leader_first(work: Callable[[], T]) -> T:
    """Runs `work` on the first host and then on the others, which find its files ready. An error stops them all."""
    if jax.process_count() == 1:
        return work()
    first = _while_others_wait(work if is_leader() else None, "the first host")
    second = _while_others_wait(None if is_leader() else work, "another host")
    return first if is_leader() else second


def on_leader(work: Callable[[], None]) -> None:
    """Runs `work` on the first host while the others wait. An error stops them all."""
    leader_first(work if is_leader() else lambda: None)


def _while_others_wait(work: Callable[[], Any] | None, who: str) -> Any:
    future: futures.Future = futures.Future()

    def run() -> None:
        try:
            future.set_result(work() if work else None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's thread would hold up Ctrl-C until the work is done
    running = True
    while running:  # one long wait would time out
        done = bool(futures.wait([future], timeout=0.5).done)
        running, failed = total(np.array([not done, done and future.exception() is not None], np.int32))
    if failed and not future.exception():
        raise InputError(f"{who} stopped with an error")
    return future.result()


def require_same(what: str, value: object) -> None:
    """Hosts that disagree would wait for each other for ever."""
    if (
        jax.process_count() > 1
        and len(set(multihost_utils.process_allgather(np.uint32(zlib.crc32(repr(value).encode()))))) > 1
    ):
        raise InputError(f"the hosts differ in their {what}: give all the same command and one shared --workdir")


def total(values: np.ndarray) -> np.ndarray:
    """The sum over the hosts."""
    return np.asarray(multihost_utils.process_allgather(values)).sum(axis=0) if jax.process_count() > 1 else values


class StopRequest:
    """SIGTERM or Ctrl-C on any host, noticed by all of them at the same step."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.signal = mesh, 0
        self.failure: Exception | None = None
        self._agreed: jax.Array | int = 0
        self._largest = jax.jit(lambda x: x.max(), out_shardings=NamedSharding(mesh, PartitionSpec()))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, frame: types.FrameType | None) -> None:
            if self.signal == number == signal.SIGINT and callable(interrupt := before[signal.SIGINT]):
                interrupt(number, frame)  # a second Ctrl-C does not wait
            self.signal = FAILED if self.failure else number

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def on_failure(self) -> Iterator[None]:
        """For work of one host alone. Raising at once would leave the others waiting, so it asks them to stop."""
        try:
            yield
        except (InputError, OSError) as error:
            if jax.process_count() == 1:
                raise
            self.failure = self.failure or error
            self.signal = FAILED

    def poll(self) -> int:
        """The signal's number, or 0. Across hosts the answer comes one call late, so that no step waits for it."""
        if jax.process_count() == 1:
            return self.signal
        answer, own = int(self._agreed), np.array([self.signal], np.int32)
        one_each = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        self._agreed = self._largest(jax.make_array_from_callback((self.mesh.size,), one_each, lambda _: own))
        return answer

    def final(self) -> int:
        """Like `poll`, but it waits for every host's latest word, and raises on all of them if one has failed."""
        number = int(np.max(multihost_utils.process_allgather(np.int32(self.signal))))
        if number == FAILED:
            raise self.failure or InputError("the first host stopped with an error")
        return number
