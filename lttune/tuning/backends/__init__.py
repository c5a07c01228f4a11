"""Where timings come from: a GPU, or a recording of one."""
