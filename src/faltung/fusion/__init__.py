"""The pass that `enable` adds to Inductor. Nothing imports it before a graph is compiled."""
