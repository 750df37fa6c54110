"""The command `plait`. `verbs` declares it, and imports what does the work only once a verb has been chosen."""

from plait.cli.verbs import main

__all__ = ["main"]
