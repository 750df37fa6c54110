"""Agents and their conversations, built on Plait's public API like any other graph."""

from plait.agents.agent import Agent
from plait.agents.history import repair, trim
from plait.agents.state import AgentState, BudgetError, Meter, Outcome
from plait.agents.turn import Request

__all__ = ["Agent", "AgentState", "BudgetError", "Meter", "Outcome", "Request", "repair", "trim"]
