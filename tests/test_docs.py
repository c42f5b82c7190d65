"""The examples and the manual's Python snippets run as they are."""

import logging
import re
import runpy
import shlex
import shutil

import pytest

from tests.support import FIXTURES, ROOT, metrics
from transformer_jax.cli import main, parse_arguments
from transformer_jax.config import load_config
from transformer_jax.config.draft import flatten
from transformer_jax.config.recipes import RECIPES
from transformer_jax.config.schema import SETTING_TYPES
from transformer_jax.data import demo

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
TRAINING_EXAMPLES = ["own_attention", "recurrent_network"]  # these have tests of their own


@pytest.mark.parametrize(
    "example", [path for path in EXAMPLES if path.stem not in TRAINING_EXAMPLES], ids=lambda path: path.stem
)
def test_an_example_runs(example, capsys):
    if "nnx" in example.stem:
        try:
            from flax import nnx  # noqa: F401
        except (ImportError, AttributeError):
            pytest.skip("this Flax cannot import NNX on this JAX")
    runpy.run_path(str(example))
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_recurrent_network_trains_resumes_and_generates(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "transformer_jax")
    runpy.run_path(str(ROOT / "examples" / "recurrent_network.py"))
    (_, halfway), (_, last) = metrics("runs/recurrent", "val_loss")
    assert "resuming after step 60" in caplog.text and last < halfway < 3
    words = re.findall(r"\w+", capsys.readouterr().out)
    assert words and set(words) <= {word for text, _ in demo.pairs("test") for word in re.findall(r"\w+", text)}


@pytest.mark.slow
def test_the_transformer_with_its_own_attention_trains_on_a_mesh(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "transformer_jax")
    model = runpy.run_path(str(ROOT / "examples" / "own_attention.py"))["model"]
    assert "(data 2, fsdp 2, tensor 2)" in caplog.text
    assert model.translate(["The girl buys the lamp."])[0].startswith("Das Mädchen kauft")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_a_pages_snippets_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(encoding="utf-8"), {}
    shutil.copytree(FIXTURES / "format1" / "export", tmp_path / "runs" / "demo")
    monkeypatch.chdir(tmp_path)
    if page.stem == "ctranslate2":
        assert main(["export", "runs/demo", "exported", "--format", "ctranslate2"]) == 0
    for snippet in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(snippet, namespace)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    assert set(re.findall(r"--config\.([a-z]+\.[a-z_0-9]+)", text)) <= SETTING_TYPES.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_a_pages_command_lines_parse_and_its_links_name_real_headings(page):
    text = page.read_text(encoding="utf-8")
    shell = "".join(re.findall(r"^```sh.*?\n(.*?)^```", text, re.DOTALL | re.MULTILINE)).replace("\\\n", " ")
    for line in re.findall(r"(?:^| )transformer-jax ([a-z].*)", shell, re.MULTILINE):
        args = parse_arguments(shlex.split(line.partition(" > ")[0].removesuffix(" &"), comments=True))
        if getattr(args, "config", None) and (RECIPES / f"{args.config}.py").exists():
            load_config(args.config, args.overrides)
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", text):
        target = page.parent / link if link else page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link


def test_the_manuals_defaults_are_the_real_ones():
    text = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    stated = {}
    for section, body in re.findall(r"^## (\w+)\n(.*?)(?=^## )", text, re.DOTALL | re.MULTILINE):
        for names, values in re.findall(r"^\| (`.*?`) \|(.*?)\|", body, re.MULTILINE):
            keys = [f"{section}.{name}" for name in re.findall(r"\w+", names)]
            stated |= dict(zip(keys, values.strip().split(", "), strict=True))
    assert stated.keys() == SETTING_TYPES.keys()
    assert flatten(load_config({}, stated)) == flatten(load_config({}))


def test_the_manual_names_every_recipe():
    text = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [path.stem for path in RECIPES.glob("*.py") if f"`{path.stem}`" not in text] == []


def test_the_paths_in_the_architecture_exist():
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    assert [
        path for path in paths if not (ROOT / "transformer_jax" / path).exists() and not (ROOT / path).exists()
    ] == []
