"""For testing what is built on Plait, with no network and no key."""

from plait.testing.scripted import ModelCall, ScriptedModel, Stall

__all__ = ["ModelCall", "ScriptedModel", "Stall"]
