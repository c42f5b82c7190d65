"""Plain JAX functions with no Flax in them: attention, norms, the loss and dropout."""
