"""A device with a memory of its own, which counts its transfers and rejects tensors from the wrong side."""

import numpy as np

import splice


class Boxed:
    def __init__(self, owner, array):
        self.owner, self.array = owner, array


class FakeDevice:
    def __init__(self, name):
        self.name, self.uploads, self.downloads = name, 0, 0
        self.device = splice.Device(name, self._upload, self._download)

    def _upload(self, array):
        assert type(array) is np.ndarray
        self.uploads += 1
        return Boxed(self, array.copy())

    def _download(self, tensor):
        self.downloads += 1
        return self.unbox(tensor).copy()

    def unbox(self, tensor):
        assert isinstance(tensor, Boxed) and tensor.owner is self
        return tensor.array

    def provider(self, **functions):
        table = splice.OpTable(self.name, device=self.device)
        for op_type, function in functions.items():
            table.op(op_type)(lambda *inputs, f=function: Boxed(self, f(*map(self.unbox, inputs))))
        return table.spec()
