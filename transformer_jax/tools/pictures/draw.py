"""Attention weights as a picture or a page."""

import base64
import io
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from transformer_jax.errors import InputError
from transformer_jax.inference.inspect import AttentionMap
from transformer_jax.output import open_output

MAX_TOKENS = 128
CELL_INCHES, MARGIN_INCHES, MAX_PIXELS = 0.13, 1.6, 2**26


def file_format(path: str | os.PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".png", ".svg", ".html"):
        raise InputError(f"{path}: the name must end in .png, .svg or .html")
    return suffix[1:]


def check_length(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise InputError(f"the text has {tokens:,} tokens, and a picture takes at most {MAX_TOKENS}")


def draw_attention(maps: Mapping[str, AttentionMap], path: str | os.PathLike) -> None:
    """Writes the result of `model.attention(text)`, `[layers, heads, queries, keys]` each, as .png, .svg or .html."""
    form = file_format(path)
    with open_output(path) as file:
        file.write(_page(maps) if form == "html" else _picture(maps, form))


def _label(token: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in token.lstrip("\u2581") or token)


def _page(maps: Mapping[str, AttentionMap]) -> bytes:
    data = {
        name: {
            "shape": found.weights.shape,
            "weights": base64.b64encode(np.round(found.weights * 255).astype(np.uint8).tobytes()).decode(),
            "queries": list(map(_label, found.queries)),
            "keys": list(map(_label, found.keys)),
        }
        for name, found in maps.items()
    }
    template = Path(__file__).with_name("attention.html").read_text(encoding="utf-8")
    return template.replace("ATTENTION_DATA", json.dumps(data).replace("<", "\\u003c")).encode()


def _font_families(maps: Mapping[str, AttentionMap], form: str) -> list[str]:
    from transformer_jax.tools.pictures.fonts import families_for

    tokens = [token for found in maps.values() for token in (*found.queries, *found.keys)]
    families, missing = families_for("".join(map(_label, tokens)))
    if missing and form == "png":
        raise InputError(
            f"no installed font has {' '.join(missing[:10])}, so a PNG cannot show the text: install one, such as "
            "Noto, or draw an SVG (.svg) or an HTML page (.html), which use their viewer's fonts"
        )
    return [*families, "sans-serif"]


def _picture(maps: Mapping[str, AttentionMap], form: str) -> bytes:
    """Each kind of attention is one mosaic, a layer to a row and a head to a column, with a cell's gap between."""
    import matplotlib
    from matplotlib.figure import Figure

    style: dict[str, Any] = {"fontsize": 7, "fontfamily": _font_families(maps, form), "parse_math": False}
    mosaics = []
    for found in maps.values():
        gapped = np.pad(found.weights, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
        mosaics.append(gapped.swapaxes(1, 2).reshape(len(gapped) * gapped.shape[2], -1)[:-1, :-1])
    width = max(m.shape[1] for m in mosaics) * CELL_INCHES + MARGIN_INCHES
    height = sum(len(m) * CELL_INCHES + MARGIN_INCHES for m in mosaics)
    figure, top = Figure(figsize=(width, height), dpi=min(150, (MAX_PIXELS / width / height) ** 0.5)), height
    for (name, found), mosaic in zip(maps.items(), mosaics, strict=True):
        (layers, heads, queries, keys), (tall, wide) = found.weights.shape, np.array(mosaic.shape) * CELL_INCHES
        top -= tall + MARGIN_INCHES
        axes = figure.add_axes((1.1 / width, (top + 1.0) / height, wide / width, tall / height))
        axes.imshow(mosaic, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        axes.set_title(f"{name} attention: each row attends to the columns", pad=18)
        for axis, tokens, repeats in (axes.yaxis, found.queries, layers), (axes.xaxis, found.keys, heads):
            places = (np.arange(repeats)[:, None] * (len(tokens) + 1) + np.arange(len(tokens))).ravel()
            turn = 90 * (axis is axes.xaxis)
            axis.set_ticks(places, [_label(t) for t in tokens] * repeats, rotation=turn, **style)
        for layer in range(layers):
            axes.text(
                mosaic.shape[1], (layer + 0.5) * (queries + 1) - 1, f"layer {layer + 1}", rotation=-90, va="center"
            )
        for head in range(heads):
            axes.text((head + 0.5) * (keys + 1) - 1, -1, f"head {head + 1}", ha="center")
    out = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # only from an SVG, whose viewer picks the fonts
        figure.savefig(out, format=form)
    return out.getvalue()
