import pytest

from tests.support import small_config
from transformer_jax.kernels import devices


@pytest.mark.parametrize(
    ("flags", "dtype"), [("avx2 avx512_bf16 fsrm", "bfloat16"), ("avx2 avx512f", "float32"), (None, "float32")]
)
def test_the_fastest_type_follows_the_cpu_and_auto_does_not(tmp_path, monkeypatch, flags, dtype):
    if flags:
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    monkeypatch.setattr(devices, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(devices, "_cpu_has_bfloat16", devices._cpu_has_bfloat16.__wrapped__)
    assert small_config(dtype="fastest").compute_dtype == dtype
    assert small_config(dtype="auto").compute_dtype == "float32"
