"""Times nerv_torch beside its peers. Run `python -m benchmarks --help`."""
