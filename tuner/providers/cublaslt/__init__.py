"""cuBLASLt as a provider of matmul engines."""
