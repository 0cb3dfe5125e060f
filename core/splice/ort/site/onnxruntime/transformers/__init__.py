import sys

from splice.ort import stand_in

__path__ += stand_in.real_folders("transformers")
sys.path += __path__[1:]  # The modules there import each other by their bare names.
