"""Our own kernels: their parameters, where they fit, and how they are launched."""
