"""Typed graphs of plain functions that stream, loop, run in parallel, pause for a person and survive a crash."""

from plait.builders import Chain, Graph, Workflow
from plait.callbacks import Callback
from plait.errors import (
    BranchError,
    CompileError,
    GraphRunError,
    Interrupt,
    MappingError,
    MaxStepsError,
    MergeError,
    NodeRunError,
    NoOutputError,
    Paused,
    PlaitError,
    ResumeError,
    RunBusyError,
)
from plait.graph.definition import END, START, Node
from plait.runtime import Component, Context, Migration, Resume, Runnable
from plait.streams import Stream, concat

__all__ = [
    "END",
    "START",
    "BranchError",
    "Callback",
    "Chain",
    "CompileError",
    "Component",
    "Context",
    "Graph",
    "GraphRunError",
    "Interrupt",
    "MappingError",
    "MaxStepsError",
    "MergeError",
    "Migration",
    "NoOutputError",
    "Node",
    "NodeRunError",
    "Paused",
    "PlaitError",
    "Resume",
    "ResumeError",
    "RunBusyError",
    "Runnable",
    "Stream",
    "Workflow",
    "concat",
]
