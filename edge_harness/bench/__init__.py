"""The measurements behind the benchmarks."""
