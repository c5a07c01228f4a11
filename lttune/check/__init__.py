"""`lttune check`: what int8 costs a language model in accuracy, and what it gains in speed."""
