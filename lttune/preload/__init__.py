"""`lttune run`: tuned algorithms for a program that cannot be changed."""
