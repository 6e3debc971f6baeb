"""What `gemm`, `fft` and `winograd` share: any pass as batched matrix products over tiles of bounded size."""
