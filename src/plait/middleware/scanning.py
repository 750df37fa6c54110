"""Replacing a pattern's matches in text that comes in pieces, exactly as if it had come whole."""

import re
from collections.abc import Sequence

from plait.errors import UsageError, needs_extra

with needs_extra("redact"):
    import regex

CONTEXT = 256
"""Characters that are kept for a pattern to look behind."""
_FLAGS = ("ASCII", "DOTALL", "IGNORECASE", "MULTILINE", "VERBOSE")
_CLASS_OR_ESCAPE = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\.|\$", re.DOTALL)
_BEYOND_THE_END = r"\Z[\s\S]"
_LOOK_AT_THE_END = {r"\b": "", r"\B": "", r"\Z": "", "$": r"\n?"}
"""Assertions that the next character can change, and what may lie between them and the end of the text so far."""


class Rule:
    """One pattern. `undecided` partly matches from wherever the pattern would run into the end of the text so far."""

    def __init__(self, pattern: str | re.Pattern[str], replacement: str) -> None:
        source = getattr(pattern, "pattern", pattern)
        if not isinstance(source, str):
            raise UsageError(f"redact takes regular expressions for text, not {pattern!r:.60}")
        given = pattern.flags if isinstance(pattern, re.Pattern) else 0
        flags = sum(getattr(regex, name) for name in _FLAGS if given & getattr(re, name))
        try:
            self.pattern = regex.compile(source, flags if isinstance(pattern, str | re.Pattern) else pattern.flags)
        except regex.error as error:
            raise UsageError(f"a pattern of redact is wrong ({error}): use re.escape for plain text") from None
        if self.pattern.match(""):
            raise UsageError(f"the pattern {source!r:.60} matches empty text: make it need at least one character")
        wary = _CLASS_OR_ESCAPE.sub(_waiting_at_the_end, source) + ("\n" if self.pattern.flags & regex.VERBOSE else "")
        self.undecided = regex.compile(f"(?>{wary}){_BEYOND_THE_END}", self.pattern.flags)
        self.replacement = replacement

    def replace(self, text: str) -> str:
        return self.pattern.sub(lambda match: self.replacement if match[0] else "", text)


def _waiting_at_the_end(token: re.Match[str]) -> str:
    gap = _LOOK_AT_THE_END.get(token[0])
    return token[0] if gap is None else f"(?:{gap}{_BEYOND_THE_END}|{token[0]})"


class Scanner:
    """One text, through each rule in turn."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._stages = [_Stage(rule) for rule in rules]
        self.has_replaced = False

    def feed(self, text: str, *, last: bool = False) -> str:
        """As much of the result as nothing that follows can change."""
        for stage in self._stages:
            if text or last:
                text = stage.feed(text, last)
                self.has_replaced |= stage.has_replaced
        return text


class _Stage:
    has_replaced = False

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._behind = ""
        self._held: list[str] = []
        self._owed = 0
        """Characters that must come before the next scan, so that a long undecided stretch costs linear time."""

    def feed(self, piece: str, last: bool) -> str:
        self._held.append(piece)
        self._owed -= len(piece)
        if self._owed > 0 and not last:
            return ""
        text, done = "".join([self._behind, *self._held]), len(self._behind)
        safe = len(text) if last else self._decided(text, done)
        parts = []
        for match in self._rule.pattern.finditer(text, done) if safe > done else ():
            start, end = match.span()
            if start >= safe:
                break
            if end == start and not last:  # after an empty match, a longer one is sought, which may be undecided
                safe = start
                break
            if end > start:
                parts += [text[done:start], self._rule.replacement]
                done, self.has_replaced = end, True
                safe = safe if end <= safe else self._decided(text, end)
        parts.append(text[done:safe])
        self._behind, self._held = text[max(0, safe - CONTEXT) : safe], [text[safe:]]
        self._owed = (len(text) - safe - CONTEXT) // 2
        return "".join(parts)

    def _decided(self, text: str, start: int) -> int:
        """Up to here, more text can neither make a match nor change one."""
        found = self._rule.undecided.search(text, start, partial=True)
        return found.start() if found else len(text)
