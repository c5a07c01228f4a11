"""Fusion in a compiled model: a pass over Inductor's graph, which knows no model."""
