"""Chat models: components from messages to a reply. An SDK is imported only when its model is made."""

from plait.models.anthropic import AnthropicChat
from plait.models.chat import ChatModel, StructuredModel
from plait.models.errors import (
    AuthenticationError,
    ContextTooLongError,
    CutOffError,
    EmptyReplyError,
    FilteredError,
    InvalidOutputError,
    ModelError,
    RateLimitError,
    UnavailableError,
)
from plait.models.openai import OpenAIChat
from plait.models.options import ModelOptions, ToolSpec
from plait.models.output import OutputType

__all__ = [
    "AnthropicChat",
    "AuthenticationError",
    "ChatModel",
    "ContextTooLongError",
    "CutOffError",
    "EmptyReplyError",
    "FilteredError",
    "InvalidOutputError",
    "ModelError",
    "ModelOptions",
    "OpenAIChat",
    "OutputType",
    "RateLimitError",
    "StructuredModel",
    "ToolSpec",
    "UnavailableError",
]
