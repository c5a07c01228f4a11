"""What the benchmarks race against."""
