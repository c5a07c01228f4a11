"""The dense GEMMs: `gemm` and `gemm_dequant`."""
