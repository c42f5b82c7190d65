"""Several devices and hosts: the mesh, the layout of arrays on it, and agreement among processes."""
