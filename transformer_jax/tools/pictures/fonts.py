"""Finding installed fonts for the characters that Matplotlib's own lacks."""

import contextlib

from matplotlib import font_manager, ft2font


def families_for(text: str) -> tuple[list[str], list[str]]:
    """Returns font families that draw the text, Matplotlib's default first, and the characters that none has."""
    default = ft2font.FT2Font(font_manager.findfont(font_manager.FontProperties()))
    families = [default.family_name]
    missing = _lacking(default, sorted(set(text)))
    # Matplotlib's own list is cached on disk, and so lacks the fonts that were installed since.
    for path in sorted(font_manager.findSystemFonts() if missing else (), key=_plainest_first):
        with contextlib.suppress(OSError, RuntimeError):  # a file that FreeType cannot read, or a bitmap font
            font = ft2font.FT2Font(path)
            still_missing = _lacking(font, missing)
            is_placeholder = font.family_name.replace(" ", "").lstrip(".").startswith("LastResort")
            if still_missing != missing and font.scalable and not is_placeholder:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing = still_missing
        if not missing:
            break
    return families, missing


def _lacking(font: ft2font.FT2Font, characters: list[str]) -> list[str]:
    return [character for character in characters if not font.get_char_index(ord(character))]


def _plainest_first(path: str) -> tuple[bool, str]:
    return "regular" not in path.lower(), path
