"""The search for settings with which a job fits. Each change that it names has been compiled, and saves memory.

It first makes changes until the job fits, those that cost the least speed first. Then it takes back all that it can.
"""

import bisect
import itertools
import math
from collections.abc import Callable
from typing import Any

from transformer_jax.config.draft import flatten, with_values
from transformer_jax.config.schema import Config, MeshConfig
from transformer_jax.data.batches import batch_rows
from transformer_jax.errors import InputError
from transformer_jax.parallel import sharding
from transformer_jax.tools.plan.needs import Cluster, needs
from transformer_jax.training.fit import check_fit

LEAST_SAVING = 0.02  # of a device's memory. A change that saves less is within the estimate's error
MOST_TENSOR = 8  # it talks in every layer, so it stays within one node's fast links
REMAT = ["none", "products", "full"]


def with_simplest_mesh(config: Config, cluster: Cluster) -> Config:
    """The config on a data-parallel mesh. Where the batch has too few rows for that, devices share a row."""
    data_parallel = with_values(config, flatten(MeshConfig(), "mesh."))
    splits = itertools.product(_divisors(cluster.devices), repeat=2)
    for context, tensor in sorted(splits, key=math.prod):
        candidate = with_values(data_parallel, {"mesh.context": context, "mesh.tensor": tensor})
        if tensor <= MOST_TENSOR and _is_possible(candidate, cluster):
            return candidate
    return data_parallel  # which is refused, with a batch size that would do


def fitted(config: Config, cluster: Cluster) -> Config:
    """The config with the mildest changes that make it fit. If none do, the one that took the least memory."""
    search = _Search(config, cluster)
    for remedy in search.sharded, search.accumulated, search.rematerialised, search.scanned:
        search.take_if_smaller(remedy(search.best))
    model_axes = ("expert", "tensor", "context") if config.model.experts else ("tensor", "context")
    for axis in model_axes:
        while search.take_if_smaller(search.split_further(axis)):
            pass
    if search.fits(search.best):
        search.take_back()
    return search.best


def changes(config: Config, changed: Config) -> dict[str, Any]:
    """The settings in which `changed` differs, by full name."""
    before = flatten(config)
    return {key: value for key, value in flatten(changed).items() if value != before[key]}


class _Search:
    """The best config so far, and the changes that can be tried on it."""

    def __init__(self, config: Config, cluster: Cluster) -> None:
        self.given = config
        self.best = config
        self.cluster = cluster

    def memory(self, config: Config) -> int:
        return needs(config, self.cluster)["memory_bytes_per_device"]

    def fits(self, config: Config) -> bool:
        return _is_possible(config, self.cluster) and needs(config, self.cluster)["fits"]

    def take_if_smaller(self, candidate: Config | None) -> bool:
        """Makes `candidate` the best, if the best does not fit yet and this one needs less memory."""
        if candidate is None or self.fits(self.best) or not _is_possible(candidate, self.cluster):
            return False
        is_smaller = self.fits(candidate) or self.memory(candidate) < (1 - LEAST_SAVING) * self.memory(self.best)
        if is_smaller:
            self.best = candidate
        return is_smaller

    def sharded(self, config: Config) -> Config:
        """With the state split over all the devices that split the batch."""
        shape = self.cluster.mesh(config).shape
        return self._with_fsdp(config, shape["data"] * shape["fsdp"])

    def accumulated(self, config: Config) -> Config:
        """With microbatches of one row on each device."""
        rows_per_device = _rows(config) // sharding.row_shards(self.cluster.mesh(config))
        return with_values(config, {"train.accumulate": rows_per_device})

    def rematerialised(self, config: Config) -> Config:
        return with_values(config, {"model.remat": "full"})

    def scanned(self, config: Config) -> Config:
        is_scanned = needs(config, self.cluster)["scan_layers"]
        return config if is_scanned else with_values(config, {"model.scan_layers": True})

    def split_further(self, axis: str) -> Config | None:
        """The best with twice the devices on a mesh axis, and as few rows on each as before. None if none are left."""
        shape = dict(self.cluster.mesh(self.best).shape)
        spare = shape["data"] * shape["fsdp"]
        if spare % 2 or (axis == "tensor" and shape[axis] >= MOST_TENSOR):
            return None
        shape |= {axis: 2 * shape[axis], "fsdp": spare // 2, "data": -1}
        candidate = with_values(self.best, flatten(shape, "mesh."))
        return self.accumulated(candidate) if _is_possible(candidate, self.cluster) else None

    def take_back(self) -> None:
        """Gives each changed setting the mildest value with which the job still fits, the costliest setting first."""
        given = self.given

        def setting(key: str) -> Callable[[Config, Any], Config]:
            return lambda config, value: with_values(config, {key: value})

        remats = REMAT[REMAT.index(given.model.remat) : REMAT.index(self.best.model.remat)]
        self._take_first_that_fits(setting("model.remat"), remats)
        counts = _divisors(self.best.train.accumulate)[:-1]
        self._take_first_that_fits(setting("train.accumulate"), [n for n in counts if n >= given.train.accumulate])
        self._take_first_that_fits(setting("model.scan_layers"), [given.model.scan_layers])
        if self.best.mesh != given.mesh:
            self._take_first_that_fits(self._with_fsdp, _divisors(self.cluster.mesh(self.best).shape["fsdp"])[:-1])

    def _take_first_that_fits(self, change: Callable[[Config, Any], Config], values: list[Any]) -> None:
        """`values` go from the one that needs the most memory to the one that needs the least."""
        candidates = [change(self.best, value) for value in values]
        first = bisect.bisect_left(candidates, True, key=self.fits)
        if first < len(candidates):
            self.best = candidates[first]

    def _with_fsdp(self, config: Config, size: int) -> Config:
        changed = with_values(config, {"mesh.fsdp": size, "mesh.data": -1})
        is_same_mesh = self.cluster.mesh(changed).shape == self.cluster.mesh(self.given).shape
        return with_values(config, flatten(self.given.mesh, "mesh.")) if is_same_mesh else changed


def _is_possible(config: Config, cluster: Cluster) -> bool:
    """Whether the mesh divides the devices and the work. Nothing is compiled."""
    try:
        check_fit(config, cluster.mesh(config), _rows(config), (config.max_length, 0))
    except InputError:
        return False
    return True


def _rows(config: Config) -> int:
    return batch_rows(config.train.batch_tokens, config.max_length)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
