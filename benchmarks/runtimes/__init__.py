"""Whole programs, with and without lttune."""
