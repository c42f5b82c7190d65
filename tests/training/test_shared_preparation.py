"""Real processes that prepare one corpus: two hosts, two runs at once, and kills."""

import json
import signal
import sys

import numpy as np
import pytest

from tests.support import FIXTURES, MICRO, assert_refused, finish, free_port, metrics, start, train_arguments
from transformer_jax import files
from transformer_jax.data import demo
from transformer_jax.data.token_cache import TokenCache
from transformer_jax.tasks import Translation
from transformer_jax.tasks.tokenizing import Tokenizing

SHARDS = 8

# Runs the command, and notes each shard that it writes. It starts on the first only once PROCESSES have one, so that
# neither can do all the work while the other is still importing. It is killed after writing the tokens of its KILL-th.
WATCHED = """
import os, pathlib, signal, sys, time
from transformer_jax import cli
from transformer_jax.data import token_file
from transformer_jax.tasks import tokenizing

tokenizing.THREADS = 1  # with many, one process would read ahead through all these small shards
folder, processes, kill = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
log = folder / f"{os.getpid()}.log"
write_footer = token_file.write_footer

def watched(file, contents, notes):
    with log.open("a") as out:
        print(pathlib.Path(notes["first"].partition(",")[0]).name, file=out)
    while len(list(folder.glob("*.log"))) < processes:
        time.sleep(0.05)
    if len(log.read_text().split()) == kill:
        os.kill(os.getpid(), signal.SIGKILL)
    write_footer(file, contents, notes)

token_file.write_footer = watched
sys.exit(cli.main(sys.argv[7:]))
"""


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """A folder with the same rows as whole.jsonl and as part-*.jsonl."""
    folder = tmp_path_factory.mktemp("shards")
    lines = [json.dumps({"text": target}) + "\n" for _, target in demo.pairs("test")]
    (folder / "whole.jsonl").write_text("".join(lines))
    for number, part in enumerate(np.array_split(lines, SHARDS)):
        (folder / f"part-{number}.jsonl").write_text("".join(part))
    return folder


def arguments(corpus, run, *settings):
    base = ["train", "--config", MICRO, "--workdir", run, "--config.model.kind=decoder", "--config.train.steps=3"]
    return [*base, f"--config.data.train={corpus}", *settings]


@pytest.fixture(scope="module")
def one_file_losses(shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("one-file")
    finish(start(*arguments(shards / "whole.jsonl", run)))
    return metrics(run)


@pytest.fixture
def watched(tmp_path):
    """Starts commands together. Gives the processes, and a function that lists the shards that each has written."""
    started = []

    def start_together(*commands, kill=0):
        folder = tmp_path / f"logs-{len(started)}"
        folder.mkdir()
        launcher = sys.executable, "-c", WATCHED, str(folder), str(len(commands)), str(kill)
        started.extend(start(*command, launcher=launcher) for command in commands)
        return started[-len(commands) :], lambda: [log.read_text().split() for log in folder.glob("*.log")]

    yield start_together
    for process in started:
        process.kill()


def as_two_hosts(command):
    cluster = "--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2, "--process-id"
    return [[*command, *cluster, host] for host in range(2)]


@pytest.mark.slow
def test_two_hosts_share_the_shards(shards, tmp_path, watched, one_file_losses):
    both, written = watched(*as_two_hosts(arguments(shards / "part-*.jsonl", tmp_path / "run")))
    for process in both:
        finish(process)
    first, second = written()
    assert sorted(first + second) == [f"part-{number}.jsonl" for number in range(SHARDS)]
    np.testing.assert_allclose(metrics(tmp_path / "run"), one_file_losses, rtol=1e-4)


@pytest.mark.slow
def test_a_kill_loses_one_shard_of_each_host(shards, tmp_path, watched, one_file_losses):
    command = arguments(shards / "part-*.jsonl", tmp_path / "run")
    both, written = watched(*as_two_hosts(command), kill=3)
    assert -signal.SIGKILL in [process.wait(300) for process in both]
    finished = {shard for log in written() for shard in log[:-1]}
    assert len(finished) >= 2

    [resumed], rewritten = watched(command)
    finish(resumed)
    [again] = rewritten()
    assert not finished & set(again)
    assert not list((tmp_path / "run" / "tokens").glob(".*"))  # neither a lock nor an unfinished file is left
    assert metrics(tmp_path / "run") == one_file_losses


@pytest.mark.slow
def test_two_runs_that_start_at_once_share_a_cache(shards, tmp_path, watched, one_file_losses):
    cache = f"--config.data.cache={tmp_path}/cache"
    both, written = watched(*(arguments(shards / "part-*.jsonl", tmp_path / name, cache) for name in "ab"))
    for process in both:
        finish(process)
    first, second = written()
    assert len(first + second) == SHARDS
    assert metrics(tmp_path / "a") == metrics(tmp_path / "b") == one_file_losses
    assert not (tmp_path / "a" / "tokens").exists()


@pytest.mark.slow
def test_two_hosts_share_a_cache_in_a_bucket(shards, tmp_path, watched, one_file_losses, bucket):
    command = arguments(shards / "part-*.jsonl", tmp_path / "run", f"--config.data.cache={bucket.url}/cache")
    both, written = watched(*as_two_hosts(command))
    for process in both:
        finish(process)
    assert sorted(log[0] for log in written()) == ["part-0.jsonl", "part-1.jsonl"]  # each begins with its own share
    np.testing.assert_allclose(metrics(tmp_path / "run"), one_file_losses, rtol=1e-4)


@pytest.mark.slow
def test_a_later_run_finds_everything_and_deletes_nothing(corpus, tmp_path, command, monkeypatch):
    def names():
        return {path.name for path in (tmp_path / "cache").iterdir()}

    monkeypatch.chdir(tmp_path)
    borrowed = FIXTURES / "format2" / "run"
    assert command(*train_arguments(corpus, "other", data_cache="cache", data_tokenizer=borrowed))[0] == 0
    of_the_other = names()
    assert command(*train_arguments(corpus, "first", data_cache="cache"))[0] == 0
    of_both = names()
    assert of_both > of_the_other

    monkeypatch.setattr(Translation, "train_tokenizer", lambda *_: pytest.fail("it was trained again"))
    monkeypatch.setattr(Tokenizing, "_block", lambda *_: pytest.fail("it was tokenised again"))
    assert command(*train_arguments(corpus, "second", data_cache="cache", train_seed=1))[0] == 0
    monkeypatch.chdir(corpus)  # a resumed run finds its cache from any folder
    assert command("train", "--workdir", tmp_path / "first", "--config.train.steps=7")[0] == 0
    assert names() == of_both


def test_a_cache_that_is_a_file_is_refused(corpus, tmp_path, command):
    result = command(*train_arguments(corpus, tmp_path / "run", data_cache=corpus / "val.en"))
    assert_refused(result, "data.cache", "name a folder")


def test_a_file_that_another_process_is_making_is_left_to_it(tmp_path):
    ours, theirs = (TokenCache(files.absolute(tmp_path)) for _ in range(2))
    made = []

    def content(name):
        made.append(name)
        if name == "c":  # the other process dies
            claim.__exit__(None, None, None)
        return b""

    claim = theirs._claim("a")
    assert claim.__enter__()
    ours.fill(["a", "b", "c"], ours.maker(content))
    assert made == ["b", "c", "a"]
