"""Every error that Splice raises. Each message names the cause and, where there is one, the fix."""


class SpliceError(Exception):
    """The base of all the errors here."""


class NoSuchFile(SpliceError, FileNotFoundError):
    """A model, its external data or an input file is not where it was said to be."""


class InvalidModel(SpliceError, ValueError):
    """The file is not an ONNX model, or the model breaks the standard."""


class InvalidArgument(SpliceError, ValueError):
    """A feed, a name, a shape or an option is wrong."""


class UnknownProvider(InvalidArgument):
    """No installed provider has that name."""


class UnsupportedOperator(SpliceError, NotImplementedError):
    """None of the session's providers runs some of the model's nodes."""


class ProviderUnavailable(SpliceError, RuntimeError):
    """The provider exists, but this machine lacks a package or a device that it needs."""


class OutOfMemory(SpliceError, MemoryError):
    """A device has no memory left for the run. The session stays usable."""


class PluginError(SpliceError, RuntimeError):
    """A plugin could not be loaded, or broke the contract."""


class ProviderError(SpliceError, RuntimeError):
    """A provider failed while it claimed, compiled or ran nodes. Its own exception is the `__cause__`."""


class SessionClosed(SpliceError, RuntimeError):
    """The session was used after `close`."""


class Unsupported(SpliceError):
    """Raised by a provider, at compile time or at run time, to hand a partition to the next provider."""
