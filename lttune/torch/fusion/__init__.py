"""Joining sibling layers that read the same input into one GEMM."""
