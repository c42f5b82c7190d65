"""Conversion between our LoRA factors and PEFT's tensors.

A module of theirs has `lora_A`, [rank, inputs], and `lora_B`, [outputs, rank]. One that joins several of our matrices,
as GPT-2's `c_attn` does, has one pair for them all.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from transformer_jax.models import ModelConfig, param_shapes
from transformer_jax.storage.huggingface.families.family import Family
from transformer_jax.storage.huggingface.tensor_views import View, tensor_views
from transformer_jax.weights.lora import factor_paths

Convert = Callable[[ModelConfig, str, np.ndarray], np.ndarray]  # a family's `import_weight` or `export_weight`


class Factors(NamedTuple):
    """The update `a @ b` of a matrix [inputs, outputs]."""

    a: np.ndarray
    b: np.ndarray


class AdapterLayout:
    """Where a model's weights lie in the tensors of its family."""

    def __init__(self, family: Family, config: ModelConfig) -> None:
        self._family = family
        self._config = config
        self.shapes = traverse_util.flatten_dict(param_shapes(config), sep="/")
        self.views = tensor_views(family, family.exported_config(config), self.shapes)
        self._orders = functools.cache(self._find_orders)

    @property
    def has_inputs_first(self) -> bool:
        """Whether their matrices are [inputs, outputs], as GPT-2's are. PEFT calls that `fan_in_fan_out`."""
        return self._family.tensor_view("query/kernel", np.empty((1, 2))).shape == (1, 2)

    def matrix_shape(self, name: str) -> tuple[int, int] | None:
        """The inputs and outputs of one of their tensors, or None if it is not a matrix that LoRA adapts."""
        views = self.views.get(name)
        if not views or not views[0].path.endswith("/kernel") or "/experts/" in views[0].path:
            return None
        return self.shapes[views[0].path].shape[-2], sum(map(self._outputs, views))

    def export_factors(self, adapter: Mapping[str, np.ndarray]) -> dict[str, Factors]:
        """The factors of each adapted tensor, by its name. Joined matrices keep their own, so their ranks add up."""
        exported = {}
        for name, views in self.views.items():
            a_parts, b_parts = [], []
            before = 0
            for view in views:
                a_path, b_path = factor_paths(view.path)
                if a_path in adapter:
                    ours = Factors(View(a_path, view.position).of(adapter), View(b_path, view.position).of(adapter))
                    a, b = self._converted(ours, view.path, self._family.export_weight)
                    after = sum(map(self._outputs, views)) - before - b.shape[1]
                    a_parts.append(a)
                    b_parts.append(np.pad(b, ((0, 0), (before, after))))
                before += self._outputs(view)
            if a_parts:
                exported[name] = Factors(np.hstack(a_parts), np.vstack(b_parts))
        return exported

    def import_factors(self, by_name: Mapping[str, Factors]) -> dict[str, np.ndarray]:
        """Our stacked factors, by path. Zeros fill a layer that has a lower rank than others, or no update."""
        rank = max((len(factors.b) for factors in by_name.values()), default=0)
        adapter: dict[str, np.ndarray] = {}
        for name, joined in by_name.items():
            views = self.views[name]
            ends = np.cumsum([self._outputs(view) for view in views])
            for view, part in zip(views, np.split(joined.b, ends[:-1], axis=1), strict=True):
                a, b = self._converted(Factors(joined.a, part), view.path, self._family.import_weight)
                a_path, b_path = factor_paths(view.path)
                if a_path not in adapter:
                    *layers, inputs, outputs = self.shapes[view.path].shape
                    adapter[a_path] = np.zeros((*layers, inputs, rank), np.float32)
                    adapter[b_path] = np.zeros((*layers, rank, outputs), np.float32)
                View(a_path, view.position).of(adapter)[:, : len(b)] = a
                View(b_path, view.position).of(adapter)[: len(b)] = b
        return adapter

    def export_whole(self, adapter: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The tensors that the adapter replaces, by name."""
        family = self._family
        exported = {}
        for name, views in self.views.items():
            if views[0].path in adapter:
                weights = [family.export_weight(self._config, view.path, view.of(adapter)) for view in views]
                parts = [family.tensor_view(view.path, weight) for view, weight in zip(views, weights, strict=True)]
                exported[name] = np.concatenate(parts, axis=-1)
        return exported

    def import_whole(self, by_name: Mapping[str, np.ndarray], base: PyTree) -> dict[str, np.ndarray]:
        """The weights that these tensors replace, by path. A stack keeps the base's values in its other layers."""
        family = self._family
        of_base = traverse_util.flatten_dict(base, sep="/")
        adapter: dict[str, np.ndarray] = {}
        for name, tensor in by_name.items():
            views = self.views[name]
            for view in views:
                if not view.position:
                    adapter[view.path] = np.empty(self.shapes[view.path].shape, np.float32)
                elif view.path not in adapter:
                    adapter[view.path] = np.array(of_base[view.path], np.float32)
            parts = [family.tensor_view(view.path, view.of(adapter)) for view in views]
            ends = np.cumsum([part.shape[-1] for part in parts]).tolist()
            if tensor.shape != (needed := (*parts[0].shape[:-1], ends[-1])):
                raise ValueError(f"{name} has the shape {tensor.shape}, but the base needs {needed}")
            for view, part, values in zip(views, parts, np.split(tensor, ends[:-1], axis=-1), strict=True):
                part[...] = values
                view.of(adapter)[...] = family.import_weight(self._config, view.path, view.of(adapter))
        return adapter

    def _outputs(self, view: View) -> int:
        return self.shapes[view.path].shape[-1]

    def _converted(self, factors: Factors, path: str, convert: Convert) -> Factors:
        rows, columns = self._orders(path, convert)
        return Factors(factors.a[rows], factors.b[:, columns])

    def _find_orders(self, path: str, convert: Convert) -> tuple[np.ndarray, np.ndarray]:
        """How a family reorders a matrix's rows and columns, as Marian does. It is shown matrices of their numbers."""
        rows, columns = np.indices(self.shapes[path].shape[-2:], np.float32, sparse=True)
        rows, columns = (convert(self._config, path, numbers) for numbers in np.broadcast_arrays(rows, columns))
        return rows[:, 0].astype(int), columns[0].astype(int)
