"""Splice's errors for the calls at which onnxruntime raises a plain RuntimeError, so that either class catches them."""

from splice.errors import InvalidArgument, NoSuchFile, NotOffered


class Misuse(InvalidArgument, RuntimeError):
    """An argument is wrong, or the object is not of the kind that the call needs."""


class MissingFile(NoSuchFile, RuntimeError):
    """A file is not where it was said to be."""


class HostOnly(NotOffered, RuntimeError):
    """A value that Splice keeps in the host's memory was asked for on a device."""
