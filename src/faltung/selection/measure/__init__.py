"""Run candidates on test tensors: to time them, and to check them against float64."""
