"""Streams of chunks: making, deriving and joining them. Nothing here knows of graphs."""

from plait.streams.concat import concat, register_concat
from plait.streams.pipe import Writer, pipe
from plait.streams.stream import Ended, Named, Stream, merge, merge_named

__all__ = ["Ended", "Named", "Stream", "Writer", "concat", "merge", "merge_named", "pipe", "register_concat"]
