"""lttune's kernels against their peers."""
