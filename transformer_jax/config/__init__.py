"""The settings of a training run, and the recipes that fill them in."""

from transformer_jax.config.recipes import default_config, load_config, recipe
from transformer_jax.config.schema import Config

__all__ = ["Config", "default_config", "load_config", "recipe"]
