"""The operators, by family. Each is a pure function of tensors, which waits for no device and can be differentiated."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
