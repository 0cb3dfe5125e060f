"""Fine-tune an ordinary ONNX model. docs/training.md is the manual."""

from splice.errors import ProviderUnavailable


class _NeedsTorch(ProviderUnavailable, ImportError):
    pass


try:
    import torch  # noqa: F401
except (ImportError, OSError) as error:
    raise _NeedsTorch(
        f"Training needs PyTorch, which cannot be imported ({error}). "
        f"Install Splice with the extra [torch], or run `pip install torch`."
    ) from None

from splice.training.session import TrainingSession  # noqa: E402

__all__ = ["TrainingSession"]
