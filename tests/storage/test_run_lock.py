"""One job to a run: on a disk, on one without flock, and in a bucket. And the reports that the job writes."""

import errno
import fcntl
import os
import socket
import threading
import time
from concurrent import futures

import pytest

from tests import support
from transformer_jax import files
from transformer_jax.errors import InputError
from transformer_jax.storage import reports, run_lock
from transformer_jax.storage.run import RunFolder


@pytest.fixture(params=["flock", "flock within a node", errno.ENOSYS, errno.ENOLCK, "bucket"])
def workdir(request, tmp_path, monkeypatch):
    def flock(descriptor, operation):
        if isinstance(request.param, int):
            raise OSError(request.param, os.strerror(request.param))

    if request.param == "bucket":
        return f"{request.getfixturevalue('bucket').url}/run"
    if request.param != "flock":
        monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture(autouse=True)
def quick_renewals(monkeypatch):
    monkeypatch.setattr(run_lock, "RENEWAL_SECONDS", 0.02)


def on_node(name, workdir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: name)
        return RunFolder(workdir)


def leases(run):
    return [path.name for path in run.path.iterdir() if path.name.startswith(".lease")] if run.path.exists() else []


def test_a_live_job_keeps_out_one_on_another_node(workdir, monkeypatch):
    first = on_node("first", workdir, monkeypatch)
    second = on_node("second", workdir, monkeypatch)
    with first.locked():
        with pytest.raises(InputError, match="another job is training"), second.locked():
            pass
        first.lock.check()
    assert not leases(first)
    with second.locked():
        assert len(leases(second)) == 1


def test_a_dead_job_does_not_keep_out_its_requeue(workdir, monkeypatch):
    monkeypatch.setattr(run_lock, "EXPIRY_SECONDS", 0.05)
    run = RunFolder(workdir)
    files.write(run.path / ".lease.3", b"another-node 0123 77 5\n")
    with run.locked():
        assert leases(run) == [".lease.4"]


def test_a_job_that_died_on_this_node_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    (tmp_path / ".lease.0").write_text(f"{socket.gethostname()} 0123 77 5\n")
    with RunFolder(tmp_path).locked():
        assert not (tmp_path / ".lease.0").exists()


def test_another_thread_can_give_the_lock_back(tmp_path):
    """As in a job of several hosts, which a Python program may follow with another."""
    locked = RunFolder(tmp_path).locked()
    with futures.ThreadPoolExecutor(1) as thread:
        thread.submit(locked.__enter__).result()
    locked.__exit__(None, None, None)
    with (second := RunFolder(tmp_path)).locked():
        assert leases(second) == [".lease.0"]


def test_a_job_that_stood_still_writes_nothing_once_it_is_taken_over(bucket, monkeypatch):
    monkeypatch.setattr(run_lock, "EXPIRY_SECONDS", 0.05)
    frozen = RunFolder(f"{bucket.url}/run")
    monkeypatch.setattr(frozen.lock, "_keep_renewing", lambda is_done: None)
    with frozen.locked():
        with RunFolder(frozen.name).locked():
            pass
        with pytest.raises(InputError, match="another job has taken over"):
            frozen.reports.write(frozen.metrics, b"{}\n")
    assert not bucket.objects


def test_a_bucket_that_may_only_be_read_is_refused_at_the_start(bucket, corpus, command):
    bucket.is_read_only = True
    support.assert_refused(command(*support.train_arguments(corpus, f"{bucket.url}/run")), "cannot write", bucket.url)


def test_a_report_does_not_wait_for_the_bucket(bucket, monkeypatch):
    monkeypatch.setattr(reports, "UPLOAD_SECONDS", 0.01)
    run = RunFolder(f"{bucket.url}/run")
    lines = [b"%d\n" % step for step in range(100)]
    bucket.writable.clear()
    watchdog = threading.Timer(60, bucket.writable.set)
    watchdog.start()
    with run.reports.in_background():
        run.reports.write(run.metrics, b"")
        for line in lines:
            run.reports.append(run.metrics, line)
        assert not bucket.writes
        watchdog.cancel()
        bucket.writable.set()
        while not bucket.writes:  # with no flush
            time.sleep(0.01)
    assert bucket.get("run/metrics.jsonl") == b"".join(lines) and len(bucket.writes) <= 2
