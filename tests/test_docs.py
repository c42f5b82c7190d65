"""The examples and the manual's Python snippets run as they are."""

import re
import runpy
import shutil

import pytest

from tests.support import FIXTURES, ROOT
from transformer_jax.config.recipes import RECIPES
from transformer_jax.config.schema import SETTING_TYPES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs(example, capsys):
    if "nnx" in example.stem:
        try:
            from flax import nnx  # noqa: F401
        except (ImportError, AttributeError):
            pytest.skip("this Flax cannot import NNX on this JAX")
    runpy.run_path(str(example))
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_a_pages_snippets_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(encoding="utf-8"), {}
    shutil.copytree(FIXTURES / "format1" / "export", tmp_path / "runs" / "demo")
    monkeypatch.chdir(tmp_path)
    for snippet in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(snippet, namespace)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    assert set(re.findall(r"--config\.([a-z]+\.[a-z_0-9]+)", text)) <= SETTING_TYPES.keys()


def test_the_manual_names_every_setting_and_recipe():
    text = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    names = [key.partition(".")[2] for key in SETTING_TYPES] + [path.stem for path in RECIPES.glob("*.py")]
    assert [name for name in names if f"`{name}`" not in text] == []
