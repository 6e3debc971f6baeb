"""The errors that are Faltung's own. Bad arguments raise Python's and PyTorch's usual ones."""


class FaltungError(RuntimeError):
    """A convolution can't be run as the policy demands."""


class NoCandidateError(FaltungError):
    """Nothing can serve a problem. The message lists each candidate and why it was refused."""


class PlanFileError(FaltungError):
    """A plan file can't be read or written, or was made for another device or other versions."""
