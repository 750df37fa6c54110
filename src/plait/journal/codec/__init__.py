"""Values to rows of bytes and back: exactly, or not at all, and each repeated value once.

`kinds` and `forms` say how builtins and instances come apart, and `classes` which classes stored data may name.
`encode` and `decode` walk a value, `save` skips what `recall` knows to be unchanged, `table` keeps the rows, and
`values` puts them together. The format is described in docs/stored-format.md.
"""

from plait.journal.codec.classes import Classes, require_storable
from plait.journal.codec.fingerprint import fingerprint
from plait.journal.codec.forms import register
from plait.journal.codec.table import Ref, Row
from plait.journal.codec.values import Values

__all__ = ["Classes", "Ref", "Row", "Values", "fingerprint", "register", "require_storable"]
