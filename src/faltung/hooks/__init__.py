"""What `enable` installs in PyTorch."""
