from splice.compat.type_helper import TypeHelper

__all__ = ["TypeHelper"]
