"""Attention weights as a picture or a page."""

import base64
import io
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from transformer_jax.errors import InputError
from transformer_jax.inference.inspect import AttentionMap
from transformer_jax.output import open_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_TOKENS = 128
MAX_PIXELS = 2**26
MAX_DPI = 150

# A picture's layout, in inches. A cell is the weight of one query for one key.
CELL = 0.13
MARGINS = 1.6  # around a mosaic, on two opposite sides together
LEFT_MARGIN = 1.1
BOTTOM_MARGIN = 1.0


def file_format(path: str | os.PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".png", ".svg", ".html"):
        raise InputError(f"{path}: the name must end in .png, .svg or .html")
    return suffix[1:]


def check_length(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise InputError(f"the text has {tokens:,} tokens, and a picture takes at most {MAX_TOKENS}")


def draw_attention(maps: Mapping[str, AttentionMap], path: str | os.PathLike) -> None:
    """Writes the result of `model.attention(text)`, `[layers, heads, queries, keys]` each, as .png, .svg or .html."""
    suffix = file_format(path)
    with open_output(path) as file:
        file.write(_page(maps) if suffix == "html" else _picture(maps, suffix))


def _label(token: str) -> str:
    """Returns a token without SentencePiece's mark for a space, and with unprintable characters escaped."""
    text = token.lstrip("\u2581") or token
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _page(maps: Mapping[str, AttentionMap]) -> bytes:
    data = {
        name: {
            "shape": attention.weights.shape,
            "weights": base64.b64encode(np.round(attention.weights * 255).astype(np.uint8).tobytes()).decode(),
            "queries": list(map(_label, attention.queries)),
            "keys": list(map(_label, attention.keys)),
        }
        for name, attention in maps.items()
    }
    template = Path(__file__).with_name("attention.html").read_text(encoding="utf-8")
    return template.replace("ATTENTION_DATA", json.dumps(data).replace("<", "\\u003c")).encode()


def _font_families(maps: Mapping[str, AttentionMap], suffix: str) -> list[str]:
    from transformer_jax.tools.pictures.fonts import families_for

    tokens = [token for attention in maps.values() for token in (*attention.queries, *attention.keys)]
    families, missing = families_for("".join(map(_label, tokens)))
    if missing and suffix == "png":
        raise InputError(
            f"no installed font has {' '.join(missing[:10])}, so a PNG cannot show the text: install one, such as "
            "Noto, or draw an SVG (.svg) or an HTML page (.html), which use their viewer's fonts"
        )
    return [*families, "sans-serif"]


def _picture(maps: Mapping[str, AttentionMap], suffix: str) -> bytes:
    """Draws one mosaic for each of the maps, one above the other."""
    import matplotlib
    from matplotlib.figure import Figure

    label_style = {"fontsize": 7, "fontfamily": _font_families(maps, suffix), "parse_math": False}
    mosaics = {name: _mosaic(attention.weights) for name, attention in maps.items()}
    width = max(mosaic.shape[1] for mosaic in mosaics.values()) * CELL + MARGINS
    height = sum(mosaic.shape[0] * CELL + MARGINS for mosaic in mosaics.values())
    dpi = min(MAX_DPI, (MAX_PIXELS / width / height) ** 0.5)
    figure = Figure(figsize=(width, height), dpi=dpi)

    bottom = height
    for name, mosaic in mosaics.items():
        mosaic_height, mosaic_width = np.array(mosaic.shape) * CELL
        bottom -= mosaic_height + MARGINS
        corner = LEFT_MARGIN / width, (bottom + BOTTOM_MARGIN) / height
        axes = figure.add_axes((*corner, mosaic_width / width, mosaic_height / height))
        axes.imshow(mosaic, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        axes.set_title(f"{name} attention: each row attends to the columns", pad=18)
        _label_mosaic(axes, maps[name], label_style)

    out = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # only from an SVG, whose viewer picks the fonts
        figure.savefig(out, format=suffix)
    return out.getvalue()


def _mosaic(weights: Float[np.ndarray, "layers heads queries keys"]) -> Float[np.ndarray, "rows columns"]:
    """Tiles the weights, a layer to a row of tiles and a head to a column, with an empty cell between the tiles."""
    with_gaps = np.pad(weights, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    layers, heads, tile_height, tile_width = with_gaps.shape
    tiled = with_gaps.swapaxes(1, 2).reshape(layers * tile_height, heads * tile_width)
    return tiled[:-1, :-1]


def _label_mosaic(axes: "Axes", attention: AttentionMap, style: dict[str, Any]) -> None:
    """Writes the tokens to the left and below, the layers to the right, and the heads above."""
    layers, heads, queries, keys = attention.weights.shape
    axes.set_yticks(_cells(layers, queries), [_label(token) for token in attention.queries] * layers, **style)
    axes.set_xticks(_cells(heads, keys), [_label(token) for token in attention.keys] * heads, rotation=90, **style)
    right_edge = heads * (keys + 1) - 1
    for layer in range(layers):
        middle = (layer + 0.5) * (queries + 1) - 1
        axes.text(right_edge, middle, f"layer {layer + 1}", rotation=-90, va="center")
    for head in range(heads):
        middle = (head + 0.5) * (keys + 1) - 1
        axes.text(middle, -1, f"head {head + 1}", ha="center")


def _cells(tiles: int, tokens: int) -> list[int]:
    """Returns the tokens' cells along one side of a mosaic, which are all but the gaps."""
    return [tile * (tokens + 1) + token for tile in range(tiles) for token in range(tokens)]
