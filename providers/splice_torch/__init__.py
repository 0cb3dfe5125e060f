"""The torch provider, on the CPU or a CUDA device. Its operators are pure functions of tensors."""

from collections.abc import Sequence

import splice
from splice.errors import ProviderUnavailable

_importing = splice.ForkSafeLock(delays_forks=True)  # A child would wait for ever for an import under way.


def _create(
    device: str = "cpu",
    nodes: Sequence[str] | None = None,
    cuda_graphs: bool = False,
    allow_tf32: bool = False,
    precision: str = "float32",
    compile: bool = False,
) -> splice.Provider:
    with _importing:
        try:
            import torch  # noqa: F401
        except (ImportError, OSError) as error:
            raise ProviderUnavailable(
                f"Provider 'torch' needs PyTorch, which cannot be imported ({error}). "
                f"Install Splice with the extra [torch], or run `pip install torch`."
            ) from None
        from splice_torch.memory import open_device
        from splice_torch.provider import TorchProvider

    return TorchProvider(open_device(device), nodes, cuda_graphs, allow_tf32, precision, compile)


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [
        splice.ProviderSpec("torch", splice.API_VERSION, _create, reentrant=True, device_kinds=("cuda",), preview=False)
    ]
