"""The Hopper kernel's values, in the interpreter with race detection or, with JAX_PLATFORMS=cuda, on a GPU."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.kernels.attention_reference import call
from transformer_jax.kernels import dropout
from transformer_jax.kernels.attention import gpu, key_ranges

ON_GPU = jax.default_backend() == "gpu"
if ON_GPU:
    capability = jax.devices()[0].compute_capability
    WHY_NOT = gpu.unsupported(call(jnp.bfloat16, 64)) if capability == "9.0" else "the kernel needs a Hopper GPU"
else:
    WHY_NOT = gpu.uninterpretable()

VARIANTS = gpu.variants(call(length=1024))

runs_kernel = pytest.mark.skipif(WHY_NOT is not None, reason=str(WHY_NOT))
running = contextlib.nullcontext if ON_GPU else gpu.interpreted


@dataclasses.dataclass(frozen=True)
class Case:
    queries: int = 64
    keys: int = 64
    batch: int = 1
    kv_heads: int = 1
    group: int = 1
    dim: int = 64
    dtype: type = jnp.bfloat16
    scale: float = 0.125
    rate: float = 0.0
    soft_cap: float | None = None
    variant: gpu.Variant | None = None
    causal: bool = False
    window: int | None = None
    prefix: int | None = None
    segments: int = 0
    seed: int = 0

    def arrays(self):
        """q, k, v and the gradient of the output."""
        rng = np.random.default_rng(self.seed)
        q_shape = (self.batch, self.queries, self.kv_heads * self.group, self.dim)
        k_shape = (self.batch, self.keys, self.kv_heads, self.dim)
        return [rng.standard_normal(shape).astype(self.dtype) for shape in (q_shape, k_shape, k_shape, q_shape)]

    def seeds(self):
        return np.random.default_rng(self.seed).integers(
            2**32, size=(self.batch, self.kv_heads * self.group), dtype="u4"
        )

    def ids(self, length):
        """Runs of random lengths in a random order, one of which is padding."""
        if not self.segments:
            return np.ones((self.batch, length), np.int32)
        rng = np.random.default_rng([self.seed, length])
        count = self.segments + 1
        sizes = rng.multinomial(length, rng.dirichlet(np.full(count, 2), self.batch))
        return np.stack([np.repeat(rng.permutation(count), row) for row in sizes]).astype(np.int32)

    def ranges(self):
        return key_ranges(
            self.batch,
            self.queries,
            self.keys,
            causal=self.causal,
            window=self.window,
            segment_ids=self.ids(self.queries),
            kv_segment_ids=self.ids(self.keys),
            prefix_lengths=None if self.prefix is None else np.full(self.batch, self.prefix),
        )

    def visible(self):
        """The same mask, from its definition: [batch, queries, keys]."""
        q_ids, k_ids = self.ids(self.queries)[:, :, None], self.ids(self.keys)[:, None, :]
        behind = np.arange(self.queries)[:, None] + self.keys - self.queries - np.arange(self.keys)
        visible = (q_ids == k_ids) & (q_ids != 0)
        if self.causal:
            visible &= (behind >= 0) | (visible.cumsum(-1) <= (self.prefix or 0))
        return visible if self.window is None else visible & (abs(behind) < self.window)

    def kept(self):
        rows, columns = jnp.arange(self.queries)[:, None], jnp.arange(self.keys)
        return np.asarray(
            jax.jit(dropout.kept, static_argnums=3)(self.seeds()[..., None, None], rows, columns, self.rate)
        )

    def attend(self, q, k, v, ranges=None):
        ranges = self.ranges() if ranges is None else ranges
        options = {"dropout_rate": self.rate, "soft_cap": self.soft_cap, "variant": self.variant}
        return gpu.attend(q, k, v, ranges, self.seeds(), scale=self.scale, **options)


def with_gradients(attend, q, k, v, d_out):
    """The output and the gradients of q, k and v, in float32."""

    @jax.jit
    def run(q, k, v, d_out):
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(d_out)

    with running():
        results = run(q, k, v, d_out)
    assert [x.dtype for x in results] == [q.dtype] * 4
    return [np.asarray(x, np.float32) for x in results]


def reference(case, *arrays):
    """For the output and each gradient, its float32 value and the size of the terms that each element sums."""
    q, k, v, d_out = (x.astype(np.float32).swapaxes(1, 2) for x in arrays)
    k, v = (x.repeat(case.group, axis=1) for x in (k, v))
    scores, slope = q @ k.mT * case.scale, case.scale
    if case.soft_cap:
        squashed = np.tanh(scores / case.soft_cap)
        scores, slope = case.soft_cap * squashed, case.scale * (1 - squashed**2)
    scores = np.where(case.visible()[:, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e30))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    gain = case.kept() / np.float32(1 - case.rate)
    out = weights * gain @ v
    d_weights = d_out @ v.mT * gain
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * slope
    # That difference may cancel, but its terms' rounding errors do not.
    d_scores_size = weights * (abs(d_weights) + np.linalg.norm(out * d_out, axis=-1, keepdims=True)) * slope

    def product(a, a_size, b, group):
        value, squares = (x.reshape(case.batch, -1, group, *x.shape[2:]).sum(2) for x in (a @ b, a_size**2 @ b**2))
        return value.swapaxes(1, 2), np.sqrt(squares).swapaxes(1, 2)

    return [
        product(weights * gain, weights * gain, v, 1),
        product(d_scores, d_scores_size, k, 1),
        product(d_scores.mT, d_scores_size.mT, q, case.group),
        product((weights * gain).mT, (weights * gain).mT, d_out, case.group),
    ]


def check(case, attend=None, arrays=None):
    """Every element is right to a few roundings of its own terms, and what takes no part is exactly zero."""
    arrays = arrays or case.arrays()
    out, dq, dk, dv = results = with_gradients(attend or case.attend, *arrays)
    epsilon = float(jnp.finfo(case.dtype).eps)
    for name, got, (want, size) in zip(("out", "dq", "dk", "dv"), results, reference(case, *arrays), strict=True):
        assert got.shape == want.shape, name
        np.testing.assert_array_less(abs(got - want), epsilon * (3 * size + abs(want)) + 1e-5, err_msg=name)
    blind, unseen = ~case.visible().any(2), ~case.visible().any(1)
    assert not any(x.any() for x in (out[blind], dq[blind], dk[unseen], dv[unseen]))


@st.composite
def cases(draw, longest, most):
    """Lengths up to `longest`, and up to `most` rows, key heads and query heads per key head."""
    lengths = st.sampled_from([n for n in (127, 80, 129, 1, 64, 192, 240) if n <= longest]) | st.integers(1, longest)
    queries, causal = draw(lengths), draw(st.booleans())
    window = draw(st.none() | st.integers(1, longest))
    dim = draw(st.sampled_from([64, 128, 8, 80, 160, 256]))
    return Case(
        queries=queries,
        keys=draw(lengths | st.just(queries)),
        batch=draw(st.integers(1, most)),
        kv_heads=draw(st.integers(1, most)),
        group=draw(st.integers(1, most + 1)),
        dim=dim,
        dtype=draw(st.sampled_from([jnp.bfloat16, jnp.float16])),
        scale=draw(st.sampled_from([0.125, 0.03, 0.4, -0.2])),
        rate=draw(st.sampled_from([0.0, 0.1, 0.5])),
        soft_cap=draw(st.sampled_from([None, 1.5, 50.0])),
        variant=draw(st.sampled_from(VARIANTS)) if dim <= 64 else None,
        causal=causal,
        window=window,
        prefix=draw(st.none() | st.integers(0, longest)) if causal else None,
        segments=draw(st.integers(0, 4)),
        seed=draw(st.integers(0, 999)),
    )


# Each example compiles three kernels, which makes shrinking too slow.
NO_SHRINKING = (Phase.explicit, Phase.generate)


@runs_kernel
@settings(max_examples=3, phases=NO_SHRINKING)
@given(cases(longest=150, most=1))
# Overhanging tiles, reused slots, blocks that need no mask, and blocks that need one for a single element.
@example(Case(178, 240, causal=True, dim=128, dtype=jnp.float16))
@example(Case(80, 67, batch=2, kv_heads=2, group=2, dim=24, segments=2, rate=0.2))
# A sweep of its own for each of the gradients of k and v, and scores that reach the cap.
@example(Case(70, 70, dim=256, causal=True, soft_cap=2.0))
def test_matches_the_reference(case):
    check(case)


@runs_kernel
@pytest.mark.slow
@settings(max_examples=25, phases=NO_SHRINKING)
@given(cases(longest=260, most=2))
@example(Case(1000, 1000, kv_heads=2, causal=True, window=200, rate=0.1))
@example(Case(1, 1000, group=3, causal=True))
@example(Case(1000, 1, rate=0.5))
@example(Case(256, 240, batch=2, segments=7))
@example(Case(130, 130, causal=True, prefix=70, scale=-0.2))
@example(Case(scale=0.0, causal=True))
def test_matches_the_reference_widely(case):
    check(case)


@runs_kernel
@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize(
    "case",
    [Case(420, 450, causal=True), Case(200, 140, group=2, segments=2, rate=0.2, soft_cap=3.0), Case(40, 300)],
    ids=["slots reused", "packed", "shorter than a block"],
)
def test_every_variant_matches_the_reference(case, variant):
    check(dataclasses.replace(case, variant=variant))


@runs_kernel
@pytest.mark.slow
@pytest.mark.parametrize(("scale", "soft_cap"), [(3.0, 50.0), (20.0, 2.0), (0.125, gpu.MAX_SOFT_CAP)])
def test_the_soft_cap_is_accurate_from_far_below_it_to_far_above(scale, soft_cap):
    check(Case(scale=scale, soft_cap=soft_cap, causal=True, dtype=jnp.float16))


@runs_kernel
def test_dropout_drops_exactly_what_the_hash_says():
    case = Case(128, 128, dim=128, rate=0.3)
    identity = np.eye(128, dtype=case.dtype)[None, :, None]
    out, _, _, dv = with_gradients(case.attend, 0 * identity, identity, identity, identity)
    np.testing.assert_array_equal(out[0, :, 0] != 0, case.kept()[0, 0])
    np.testing.assert_array_equal(dv[0, :, 0].T != 0, case.kept()[0, 0])


@runs_kernel
def test_blocks_that_nobody_sees_are_not_read():
    """A weight of zero does not hide a NaN, so any visit to these blocks would show."""
    case, ids = Case(192, 192), np.repeat([[0, 1, 0]], [72, 56, 64], axis=1)
    ranges = key_ranges(1, 192, 192, segment_ids=ids)
    q, k, v, d_out = case.arrays()
    for x in q, k, v, d_out:
        x[:, :64] = x[:, 136:] = np.nan
    for result in with_gradients(lambda *qkv: case.attend(*qkv, ranges), q, k, v, d_out):
        assert np.isfinite(result).all()
        assert result[ids == 1].any(axis=-1).all()
        assert not result[ids == 0].any()


@runs_kernel
def test_huge_hidden_keys_change_nothing():
    case = Case(segments=1, dtype=jnp.float16)
    q, k, v, d_out = case.arrays()
    padding = case.ids(case.keys) == 0
    assert 0 < padding.sum() < case.keys
    k[padding] = v[padding] = 1e4
    check(case, arrays=[q, k, v, d_out])


@runs_kernel
def test_under_vmap():
    case = Case(batch=2, segments=2, causal=True)

    def one_row(*arguments):
        q, k, v, ranges = jax.tree.map(lambda x: x[None], arguments)
        return gpu.attend(q, k, v, ranges, None, scale=case.scale, dropout_rate=0.0)[0]

    check(case, lambda q, k, v: jax.vmap(one_row)(q, k, v, case.ranges()))


@runs_kernel
def test_under_shard_map_with_shared_keys():
    devices = jax.devices() if ON_GPU else jax.devices()[:1]  # The interpreter takes one device.
    mesh = jax.make_mesh((len(devices),), ("heads",), (AxisType.Auto,), devices=devices)
    case, by_head = Case(group=2 * len(devices), causal=True), P(None, None, "heads")
    check(case, jax.shard_map(case.attend, mesh=mesh, in_specs=(by_head, P(), P()), out_specs=by_head))


@runs_kernel
@pytest.mark.skipif(not ON_GPU, reason="the interpreter cannot run under the gradient of jax.checkpoint")
def test_under_checkpoint():
    case = Case(200, 200, causal=True, rate=0.1)
    check(case, jax.checkpoint(case.attend))


@runs_kernel
@pytest.mark.skipif(not ON_GPU, reason="only a GPU runs programs at the same time")
@pytest.mark.parametrize("dim", [64, 128])
def test_a_busy_gpu_is_right_and_repeats_exactly(dim):
    case = Case(1008, 1008, batch=4, kv_heads=4, group=2, dim=dim, causal=True, segments=2, rate=0.1)
    check(case)
    first, second = (with_gradients(case.attend, *case.arrays()) for _ in range(2))
    np.testing.assert_equal(first, second)


@runs_kernel
@pytest.mark.skipif(ON_GPU, reason="only the interpreter detects races")
def test_a_missing_fence_is_reported_as_a_race(monkeypatch):
    case = Case(scale=0.77)  # No other test has this scale, so the broken kernel is neither found nor left in a cache.
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.commit_smem", lambda: None)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)race detected"), gpu.interpreted():
        case.attend(*case.arrays()[:3])


@pytest.mark.skipif(gpu.unsupported(call(jnp.bfloat16, 64)) is not None, reason="this JAX is too old for the kernel")
class TestTracing:
    def test_ordinary_widths_and_grouped_keys_are_not_copied(self):
        case = Case(256, 240, group=4)
        q, k, v, _ = case.arrays()
        jaxpr = jax.make_jaxpr(lambda *qkv: case.attend(*qkv))(q, k, v)
        users = [e for e in jaxpr.eqns if any(x is y for x in e.invars for y in jaxpr.jaxpr.invars)]
        assert [e.primitive.name for e in users] == ["custom_vjp_call"]

    @pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
    def test_empty_inputs_give_zeros(self, queries, keys):
        case = Case(queries, keys)
        q, k, v, _ = case.arrays()
        np.testing.assert_array_equal(case.attend(q, k, v, key_ranges(1, queries, keys)), np.zeros_like(q), strict=True)


@pytest.mark.parametrize(("dtype", "dim", "reason"), [(jnp.float32, 64, "not float32"), (jnp.bfloat16, 264, "not 264")])
def test_refuses_with_a_reason(dtype, dim, reason):
    case = Case(dtype=dtype, dim=dim)
    assert reason in gpu.unsupported(call(dtype, dim))
    with pytest.raises(ValueError, match=reason):
        case.attend(*case.arrays()[:3])


def test_refuses_a_cap_that_would_magnify_its_rounding():
    assert "soft caps up to" in gpu.unsupported(call(soft_cap=1e6))


def test_names_the_jax_that_it_needs(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "needs JAX 0.11.2" in gpu.unsupported(call(jnp.bfloat16, 64))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert gpu.unsupported(call(jnp.float16, 128)) is None
    with pytest.raises(RuntimeError, match=r"needs JAX 0\.12\.2"), gpu.interpreted():
        pass
