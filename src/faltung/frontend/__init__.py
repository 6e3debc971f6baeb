"""What users call: the functions, their operators and autograd, and the overrides behind `enable`."""
