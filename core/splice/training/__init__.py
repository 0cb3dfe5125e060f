"""Fine-tune an ordinary ONNX model. docs/training.md is the manual."""

from splice.system.extras import require

require("torch", title="PyTorch", feature="Training", extra="torch")

from splice.training.session import TrainingSession  # noqa: E402

__all__ = ["TrainingSession"]
