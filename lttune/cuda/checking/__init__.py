"""The tuner's instruments on the GPU: random data, a timer and the references."""
