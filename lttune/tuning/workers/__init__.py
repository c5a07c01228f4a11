"""Sharing a sweep out over processes, GPUs and Ray."""
