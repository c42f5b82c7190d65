"""The package on Python 3.11, with the lowest version of each dependency that pyproject.toml allows."""

import os
import shutil
import subprocess

import pytest

from tests.data.test_wmt import assert_base_trains
from tests.support import ROOT

UV = shutil.which("uv", path=ROOT / ".tools" / "bin") or shutil.which("uv")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not UV, reason="`make setup` installs uv")]

# Between them these use every dependency that the demo does not.
TESTS = [
    "tests/data/test_columnar.py",
    "tests/data/test_tfds.py",
    "tests/storage/test_hub_revisions.py",
    "tests/storage/test_run_lock.py",
    "tests/test_files.py",
    "tests/tokenizers/test_chat.py",
    "tests/tokenizers/test_pretrained_tokenizers.py",
]
RUN_IN_A_BUCKET = "tests/storage/test_bucket_runs.py::test_a_run_is_killed_resumes_and_exports"


def run(*command, **options):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST"))}
    result = subprocess.run(list(map(str, command)), env=variables, capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def install(environment, extras=""):
    """Returns the new environment's folder of programs."""
    run(UV, "venv", "--python", "3.11", environment)
    # Copies, as a test edits a file that would otherwise be a link into uv's cache.
    pip_install = UV, "pip", "install", "--python", environment, "--link-mode", "copy"
    # Only a file of requirements makes the package's own dependencies direct ones.
    options = ["--extra", extras] if extras else []
    run(*pip_install, "--resolution", "lowest-direct", "--requirements", ROOT / "pyproject.toml", *options)
    run(*pip_install, ROOT, "hypothesis", "pytest", "safetensors")
    return environment / "bin"


def test_the_demo_trains_resumes_and_exports_and_every_format_is_read(tmp_path):
    programs = install(tmp_path / "env")

    def command(*arguments, **options):
        return run(programs / "transformer-jax", *arguments, cwd=tmp_path, **options)

    command("train", "--workdir", "run")
    last_step = max(int(path.name) for path in (tmp_path / "run" / "checkpoints").iterdir())
    resumed = command("train", "--workdir", "run", f"--config.train.steps={last_step + 2}")
    assert f"resuming after step {last_step:,}" in resumed.stderr
    command("export", "run", "exported")
    answer = command("translate", "exported", input="The girl buys the lamp because it is cheap.\n")
    assert answer.stdout == "Das Mädchen kauft die Lampe, weil sie billig ist.\n"

    command("export", ROOT / "tests" / "golden" / "llama-tied", "llama", "--format", "huggingface")
    run(programs / "pytest", "-q", *TESTS, cwd=ROOT)


def test_the_wmt_extra_works_and_leaves_buckets_alone(tmp_path):
    programs = install(tmp_path / "env", "wmt")
    assert_base_trains(tmp_path / "env", tmp_path)
    run(programs / "pytest", "-q", "-m", "slow", RUN_IN_A_BUCKET, cwd=ROOT)
