"""The code behind the fixtures that run benchmarks and graphs."""
