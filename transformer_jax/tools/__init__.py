"""Tools around the library: benchmarks, `check`, `plan` and attention pictures."""
