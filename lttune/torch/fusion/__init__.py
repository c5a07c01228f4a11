"""Running a module's linear layers as one GEMM, with the norm before it and the gate after it."""
