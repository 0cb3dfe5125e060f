"""Every error that Splice raises. Each message names the cause and, where there is one, the fix."""


class SpliceError(Exception):
    """The base of all the errors here."""


class Fail(SpliceError):
    """The base of the errors about a model or a run, rather than about the call. onnxruntime's has the same name."""


class NoSuchFile(SpliceError, FileNotFoundError):
    """A model, its external data or an input file is not where it was said to be."""


class InvalidModel(Fail, ValueError):
    """The file is not an ONNX model, or the model breaks the standard."""


class InvalidProtobuf(InvalidModel):
    """The file is not an ONNX model at all, or is cut short."""


class InvalidArgument(SpliceError, ValueError):
    """A feed, a name, a shape or an option is wrong."""


class NodeFailure(InvalidArgument, Fail):
    """The feeds passed their checks, but a node cannot take the sizes or values that reach it."""


class UnknownProvider(InvalidArgument):
    """No installed provider has that name."""


class UnsupportedOperator(Fail, NotImplementedError):
    """None of the session's providers runs some of the model's nodes."""


class NotOffered(Fail, NotImplementedError):
    """A feature of onnxruntime that Splice does not have."""


class ProviderUnavailable(Fail, RuntimeError):
    """The provider exists, but this machine lacks a package or a device that it needs."""


class OutOfMemory(NodeFailure, MemoryError):
    """The run needs more than `memory_limit` allows, or the host or a device has. The session stays usable."""


class Terminated(Fail, RuntimeError):
    """The run was stopped by `RunOptions.terminate`. The session stays usable."""


class NotFinite(Fail, FloatingPointError):
    """A loss or a gradient is infinite or NaN. The step changed nothing."""


class InvalidCheckpoint(SpliceError, ValueError):
    """The file is not a checkpoint, is damaged, or is from a later Splice."""


class PluginError(SpliceError, RuntimeError):
    """A plugin could not be loaded, or broke the contract."""


class ProviderError(Fail, RuntimeError):
    """A provider failed while it claimed, compiled or ran nodes. Its own exception is the `__cause__`."""


class SessionClosed(SpliceError, RuntimeError):
    """The session was used after `close`."""


class Unsupported(SpliceError):
    """Raised by a provider, at compile time or at run time, to hand a partition to the next provider."""
