"""torch's own check of the current GPU, on a tensor that claims to be on another."""

import jax
import pytest
import torch

from prefetch import to_device
from tests.support import plain


@pytest.mark.cpu_backend
def test_a_tensor_is_exported_with_its_own_gpu_current(monkeypatch):
    current = [0]

    def exchange(index):
        before, current[0] = current[0], index
        return before

    class OnSecondGpu(torch.Tensor):
        is_cuda = True
        device = torch.device("cuda:1")

        def get_device(self):
            return 1

    def from_dlpack(tensor):
        tensor.__dlpack__(stream=-1)
        return jax.numpy.asarray(tensor.as_subclass(torch.Tensor).numpy())

    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.numpy, "from_dlpack", from_dlpack)
    tensor = torch.arange(3.0).as_subclass(OnSecondGpu)
    with pytest.raises(BufferError, match="different CUDA device"):
        from_dlpack(tensor)
    assert plain(to_device(tensor, sharding=jax.devices()[0])) == [0, 1, 2] and current == [0]
