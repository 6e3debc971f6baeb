"""The public convolution functions, their arguments, autograd and operators."""

from faltung.api import autograd as autograd  # it completes the operators, whichever module is asked for
