"""All that the graph compiler knows about Python's types.

One rule holds throughout: never refuse a graph that is right. What cannot be known is `Any`, what may fit is
`Fit.MAYBE`, and both are checked when the value passes. The classes of pydantic, msgspec, attrs and typing_extensions
are known by their attributes, so none of those is imported.
"""

from plait.annotations.building import builder, updated
from plait.annotations.checking import checker
from plait.annotations.fields import FieldError, field_type, getter, is_dict_like, required_fields
from plait.annotations.fitting import Fit, bind, fit
from plait.annotations.forms import has_type_vars, show_type, union
from plait.annotations.records import class_hints
from plait.annotations.resolving import resolve
from plait.annotations.signatures import Parameter, Signature, read_signature

__all__ = [
    "FieldError",
    "Fit",
    "Parameter",
    "Signature",
    "bind",
    "builder",
    "checker",
    "class_hints",
    "field_type",
    "fit",
    "getter",
    "has_type_vars",
    "is_dict_like",
    "read_signature",
    "required_fields",
    "resolve",
    "show_type",
    "union",
    "updated",
]
