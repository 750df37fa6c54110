"""What people, models and tools say to each other: one frozen family for whole messages and for their chunks."""

from plait.journal.registry import allow
from plait.messages.joining import join_chunks
from plait.messages.message import Content, FinishReason, Message, Role, Usage, new_message_id
from plait.messages.parts import Media, Part, ProviderPart, Reasoning, ToolCall
from plait.streams import register_concat

register_concat(Message, join_chunks)
allow(Message)  # so that it can be stored where no annotation names it

__all__ = [
    "Content",
    "FinishReason",
    "Media",
    "Message",
    "Part",
    "ProviderPart",
    "Reasoning",
    "Role",
    "ToolCall",
    "Usage",
    "new_message_id",
]
