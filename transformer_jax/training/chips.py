"""What the accelerators can do, by their makers' figures."""

import re
from typing import NamedTuple


class Chip(NamedTuple):
    """One JAX device. On a TPU7x that is half a chip."""

    pattern: str  # matches whole words of JAX's `device_kind`
    teraflops: float  # of dense bfloat16 products that are summed in float32
    gibibytes: float


CHIPS = {
    "a40": Chip(r"A40", 150, 45),
    "a100-40gb": Chip(r"A100\b.*40GB", 312, 40),
    "a100": Chip(r"A100\b.*80GB", 312, 80),
    "l4": Chip(r"L4", 121, 22),
    "l40s": Chip(r"L40S", 362, 45),
    "h100-pcie": Chip(r"H100 PCIe", 756, 80),
    "h100-nvl": Chip(r"H100 NVL", 835, 93),
    "h100": Chip(r"H100(?! PCIe| NVL)", 989, 80),
    "h200-nvl": Chip(r"H200 NVL", 835, 140),
    "h200": Chip(r"H200(?! NVL)", 989, 140),
    "gh200": Chip(r"GH200", 989, 95),  # the smaller of its two sizes
    "b200": Chip(r"B200", 2250, 179),
    "gb200": Chip(r"GB200", 2500, 185),
    "rtx-3090": Chip(r"RTX 3090$", 71, 24),
    "rtx-4090": Chip(r"RTX 4090$", 165, 24),
    "rtx-5090": Chip(r"RTX 5090$", 210, 32),
    "tpu-v4": Chip(r"TPU v4$", 275, 32),
    "tpu-v5e": Chip(r"TPU v5 ?(lite|e)", 197, 16),
    "tpu-v5p": Chip(r"TPU v5p?$", 459, 95),
    "tpu-v6e": Chip(r"TPU v6 ?(lite|e)", 918, 32),
    "tpu-7x": Chip(r"TPU7x", 2307 / 2, 192 / 2),
}


def find_chip(device_kind: str) -> Chip | None:
    """The table's entry for a kind of device. A slice of a GPU (MIG) has none."""
    if "MIG" in device_kind:
        return None
    return next((chip for chip in CHIPS.values() if re.search(rf"\b{chip.pattern}\b", device_kind)), None)
