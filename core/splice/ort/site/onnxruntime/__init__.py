"""Splice, standing in for onnxruntime. See `splice.install_as_onnxruntime`."""

import importlib
import os

from splice.ort import names, stand_in

globals().update(stand_in.contents())
__version__ = names.STANDS_FOR
__path__ += stand_in.real_folders() or [os.path.join(__path__[0], "fallback")]
importlib.import_module(f"{__name__}.capi")
