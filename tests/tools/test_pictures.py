import base64
import io
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import font_manager, image

import transformer_jax as tj
from tests.support import FIXTURES, ROOT, assert_refused, random_model
from transformer_jax.inference.inspect import AttentionMap

TOKENS = ["</script><script>document.title='x'</script>", "$x$", "<b>&amp;", "\x01"]
HOSTILE = {"encoder": AttentionMap(np.stack([np.eye(4), np.eye(4)[::-1]])[None], TOKENS, TOKENS)}


@pytest.mark.parametrize(
    ("kind", "names"),
    [("encoder-decoder", ["encoder", "decoder", "cross"]), ("decoder", ["decoder"]), ("encoder", ["encoder"])],
)
def test_every_model_gives_its_weights(kind, names):
    maps = random_model(kind=kind, max_length=16).attention("The man sees it.")
    assert list(maps) == names
    for name, (weights, queries, keys) in maps.items():
        assert weights.shape == (2, 4, len(queries), len(keys))
        np.testing.assert_allclose((np.tril(weights) if name == "decoder" else weights).sum(-1), 1, atol=1e-5)


def test_the_command_draws_trained_and_imported_models(command, tmp_path):
    for model in FIXTURES / "format1" / "export", ROOT / "tests" / "golden" / "bert":
        assert command("attention", model, "a man", "--output", tmp_path / "a.PNG")[0] == 0
        assert image.imread(tmp_path / "a.PNG").std() > 0
    assert_refused(command("attention", model, "a", "--output", tmp_path / "a.gif"), ".png, .svg or .html")
    assert_refused(command("attention", model, "a " * 200, "--output", tmp_path / "a.svg"), "at most 128")


def test_a_picture_has_a_row_of_tiles_for_each_layer_and_a_column_for_each_head(tmp_path):
    weights = np.zeros((2, 3, 2, 4))
    weights[1, 2, 0, 1] = 1
    tj.draw_attention({"cross": AttentionMap(weights, list("ab"), list("wxyz"))}, tmp_path / "a.svg")
    encoded = re.search(r'base64,([^"]+)', (tmp_path / "a.svg").read_text())[1]
    cells = image.imread(io.BytesIO(base64.b64decode(encoded)))
    assert cells.shape == (2 + 1 + 2, 4 + 1 + 4 + 1 + 4, 4)
    is_dark = (cells[..., 0] < 0.5) & (cells[..., 3] == 1)
    assert np.argwhere(is_dark).tolist() == [[3, 11]]


def test_text_stays_text_in_a_picture(tmp_path):
    tj.draw_attention(HOSTILE, tmp_path / "a.svg")
    texts = {element.text for element in ElementTree.parse(tmp_path / "a.svg").iter("{http://www.w3.org/2000/svg}text")}
    assert texts >= {*TOKENS[:3], "\\x01"}


def test_the_page_is_self_contained(tmp_path):
    tj.draw_attention(HOSTILE, tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert page.count("<script") == page.count("</script") == 1 and not re.search("https?:|src=|href=", page)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_works_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    tj.draw_attention(HOSTILE, tmp_path / "a.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((tmp_path / "a.html").as_uri())
        assert page.title() == "Attention" and page.locator("tbody th").all_text_contents()[:3] == TOKENS[:3]
        page.locator("tbody th").nth(1).hover()
        assert page.text_content("#detail").startswith("$x$ → $x$ 1.00")
        page.select_option("#head", "2")
        page.locator("tbody th").nth(2).hover()
        assert page.text_content("#detail").startswith("<b>&amp; → $x$ 1.00")


def test_the_bytes_of_a_character_are_labelled_with_it():
    labels = random_model(kind="decoder", max_length=16).attention("お茶~")["decoder"].queries
    assert labels[-7:] == ["お 1/3", "お 2/3", "お 3/3", "茶 1/3", "茶 2/3", "茶 3/3", "~"]


def test_a_png_takes_an_installed_font_and_without_one_is_refused(tmp_path, monkeypatch):
    """Matplotlib brings a font that has circled letters, though it is not its default."""
    maps = {"encoder": AttentionMap(np.ones((1, 1, 1, 1)), ["Ⓐ"], ["Ⓐ"])}
    installed = [str(tmp_path / "damaged.ttf")]
    (tmp_path / "damaged.ttf").write_text("no font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    with pytest.raises(tj.InputError, match=r"no installed font has Ⓐ.*SVG.*HTML"):
        tj.draw_attention(maps, tmp_path / "a.png")
    tj.draw_attention(maps, tmp_path / "a.svg")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.svg", "damaged.ttf"]

    installed.append(font_manager.findfont("STIXGeneral"))
    tj.draw_attention(maps, tmp_path / "a.png")
    maps["encoder"].queries[0] = "Ⓑ"  # two boxes would look the same
    tj.draw_attention(maps, tmp_path / "b.png")
    assert (tmp_path / "a.png").read_bytes() != (tmp_path / "b.png").read_bytes()
