"""Stock PyTorch against Faltung on the user's own steps."""
