"""The pass that `enable(fuse=True)` adds to Inductor. Nothing imports it before a graph is compiled."""
