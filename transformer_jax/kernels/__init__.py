"""The model's heavy operations, as JAX functions with no Flax in them. Each fused kernel has a plain JAX reference.

attention/   scaled dot-product attention: start with `attention/dense.py`, which is equation 1
norm.py      the residual addition and its LayerNorm or RMSNorm
loss.py      the output projection with its cross-entropy
dropout.py   dropout from a hash, so that a mask is never stored
rows/        GPU kernels for the norm and the loss
tuning/      the autotuner, which checks and times the kernels on the user's chip
devices.py   which device the code being traced is for
mosaic.py    what the GPU kernels share
"""
