"""The user's entry point: a session, its bindings and its pickle."""

from splice.session.inference import InferenceSession

__all__ = ["InferenceSession"]
