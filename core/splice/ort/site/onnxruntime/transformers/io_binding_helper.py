from splice.ort.type_helper import TypeHelper

__all__ = ["TypeHelper"]
