"""Group, instance and batch norm, by Faltung's own kernels."""
