"""`nerv-torch check`, and the timing and comparison code that it shares with the benchmarks."""
