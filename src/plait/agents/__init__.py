"""Agents and their conversations, built on Plait's public API like any other graph."""

from plait.agents.agent import Agent
from plait.agents.history import repair, trim
from plait.agents.inbox import InboxFullError
from plait.agents.loop import Turn, TurnLoop
from plait.agents.state import AgentState, BudgetError, Meter, Outcome
from plait.agents.steps import Request

__all__ = [
    "Agent",
    "AgentState",
    "BudgetError",
    "InboxFullError",
    "Meter",
    "Outcome",
    "Request",
    "Turn",
    "TurnLoop",
    "repair",
    "trim",
]
