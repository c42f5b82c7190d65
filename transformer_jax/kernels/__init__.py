"""Plain JAX functions with no Flax in them: attention, the loss and dropout."""
