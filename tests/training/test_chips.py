from types import SimpleNamespace

import jax
import pytest

from transformer_jax.training.chips import CHIPS, find_chip
from transformer_jax.training.costs import utilisation

KINDS = {
    "NVIDIA A40": "a40",
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-PCIE-40GB": "a100-40gb",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA A100 80GB PCIe": "a100",
    "NVIDIA L4": "l4",
    "NVIDIA L40S": "l40s",
    "NVIDIA H100 PCIe": "h100-pcie",
    "NVIDIA H100 NVL": "h100-nvl",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200 NVL": "h200-nvl",
    "NVIDIA H200": "h200",
    "NVIDIA GH200 480GB": "gh200",
    "NVIDIA B200": "b200",
    "NVIDIA GB200": "gb200",
    "NVIDIA GeForce RTX 3090": "rtx-3090",
    "NVIDIA GeForce RTX 4090": "rtx-4090",
    "NVIDIA GeForce RTX 5090": "rtx-5090",
    "TPU v4": "tpu-v4",
    "TPU v5 lite": "tpu-v5e",
    "TPU v5": "tpu-v5p",
    "TPU v6 lite": "tpu-v6e",
    "TPU7x": "tpu-7x",
}
LOOKALIKES = [
    "NVIDIA RTX A1000",
    "NVIDIA RTX A4000",
    "NVIDIA L40",
    "NVIDIA GeForce RTX 4090 Laptop GPU",
    "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
    "TPU v4 lite",
    "cpu",
]


def test_each_chip_is_found_by_the_name_that_its_driver_gives():
    assert {kind: find_chip(kind) for kind in KINDS} == {kind: CHIPS[name] for kind, name in KINDS.items()}
    assert set(KINDS.values()) == set(CHIPS)


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_a_similar_name_is_not_taken_for_a_known_chip(kind):
    assert find_chip(kind) is None


def test_two_devices_of_a_tpu7x_share_one_chips_peak(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(device_kind="TPU7x")] * 2)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert utilisation(2307e12) == pytest.approx(1)
