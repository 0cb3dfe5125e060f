"""The user's entry point: a session, its bindings and its pickle."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from splice.session.inference import InferenceSession as InferenceSession
else:

    def __getattr__(name):
        if name != "InferenceSession":
            raise AttributeError(name)
        from splice.session.inference import InferenceSession

        return InferenceSession
