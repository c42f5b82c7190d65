import ast
import importlib
import inspect
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata

import transformer_jax as tj
from tests.support import ROOT


def test_import_and_help_load_nothing_heavy_and_change_nothing():
    program = """
import contextlib, os, sys
before = dict(os.environ)
import transformer_jax.cli
with contextlib.suppress(SystemExit):
    transformer_jax.cli.main(["train", "--help"])
assert not {"jax", "numpy", "pydantic"} & sys.modules.keys()
from transformer_jax import *
assert not {"orbax", "matplotlib", "tensorflow_datasets", "flax.nnx"} & sys.modules.keys()
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert dict(os.environ.items() - before.items()).keys() <= {"TF_CPP_MIN_LOG_LEVEL"}  # that one is JAX's
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    assert "--workdir" in done.stdout


def test_every_public_name_has_a_docstring_of_its_own():
    for name in tj.__all__:
        # `__doc__` would also show what a class inherits, and what a dataclass makes up.
        definition = ast.parse(inspect.getsource(getattr(tj, name))).body[0]
        summary = (ast.get_docstring(definition) or "").split("\n\n")[0]
        assert summary.endswith("."), name


def test_every_public_name_is_in_the_manual():
    text = "\n".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    code = re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)
    assert set(tj.__all__) - set(re.findall(r"\w+", " ".join(code))) == set()


def test_type_checkers_see_the_same_public_names():
    tree = ast.parse(inspect.getsource(tj))
    [for_checkers] = [node for node in tree.body if isinstance(node, ast.If)]
    homes = {alias.asname: node.module for node in for_checkers.body for alias in node.names}
    assert sorted(homes) == sorted(tj.__all__)
    for name, module in homes.items():
        assert getattr(importlib.import_module(module), name) is getattr(tj, name)


def test_every_imported_library_is_a_declared_dependency():
    def canonical(distribution):
        return re.match(r"[\w-]+", distribution)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [name for names in project["optional-dependencies"].values() for name in names]
    declared = set(map(canonical, project["dependencies"] + extras))
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "transformer_jax").rglob("*.py"))
    statements = re.findall(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?:$| as |  #))", source, re.MULTILINE)
    libraries = set(map("".join, statements)) - sys.stdlib_module_names - {"transformer_jax"}
    libraries.discard("compression")  # in the standard library from Python 3.14, and imported only there
    providers = metadata.packages_distributions()
    assert {"jax", "tensorstore"} <= libraries
    assert [name for name in libraries if declared.isdisjoint(map(canonical, providers.get(name, [name])))] == []
