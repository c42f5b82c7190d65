"""`transformer-jax plan`: what a job needs of its devices, and the settings with which it would fit them."""
