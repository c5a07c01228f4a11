"""`gather_gemm_scatter`: sparse convolution and mixtures of experts."""
