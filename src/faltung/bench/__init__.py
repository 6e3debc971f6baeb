"""Race Faltung against its rivals on a list of layers, check the results, and report."""
