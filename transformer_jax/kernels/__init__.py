"""The model's heavy operations, as JAX functions with no Flax in them. Each fused kernel has a plain JAX reference.

attention/       scaled dot-product attention: start with `attention/dense.py`, which is equation 1
experts/         the feed-forward networks of a mixture of experts
activations.py   the feed-forward network's activations
norm.py          the residual addition and its LayerNorm or RMSNorm
loss.py          the output projection with its cross-entropy
label_scores.py  the same for scoring, without gradients
token_chunks.py  the chunks in which those two take a batch
dropout.py       dropout from a hash, so that a mask is never stored
int8.py          a matrix in 8-bit integers, and the matmul with it
cpu_matmul.py    matmuls in the forms that XLA runs fastest on a CPU
xla_hints.py     functions that change no value, but steer XLA
rows/            GPU kernels for the norm and the loss
tuning/          the autotuner, which checks and times the kernels on the user's chip
devices.py       which device the code being traced is for
mosaic.py        what the GPU kernels share
"""
