"""Pooling and its gradients. Each pass has one way to run on a device, so nothing here is selected."""
