"""The signatures of the public names, written as the reference page shows them."""

import collections.abc
import contextlib
import enum
import inspect
import textwrap
import types
import typing

import attrs

from ffscan._io.credentials import Access
from ffscan._jobs.cleaning import calls
from ffscan._scan.options import Options, Tuning

# A TypedDict has no defaults, so they are read from what receives its keywords.
RECEIVERS = {Tuning: Options, calls.Arguments: calls._clean, Access: lambda: None}
MADE_BY_FFSCAN = {"Client", "ScanContext", "RecordingContext", "Scanner", "Source", "Action"}
SCANNER_HOOKS = {
    "check_run_config",
    "find_partitioning",
    "partitions",
    "quiet_outcomes",
    "runs_on_trio",
    "scan_partition",
    "supported_backends",
    "supports_dry_run",
}
"""The page describes these once, for all scanners."""
EMPTY = inspect.Parameter.empty


def type_text(hint):
    """A type without its modules, in the same words on every version of Python."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, typing.ForwardRef):
        return hint.__forward_arg__
    if isinstance(hint, list):
        return f"[{', '.join(map(type_text, hint))}]"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(type_text, arguments))
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(value_text, arguments))}]"
    if origin is contextlib.AbstractAsyncContextManager:
        return f"AsyncContextManager[{type_text(arguments[0])}]"
    if origin:
        return type_text(origin) + type_text(list(arguments))
    if hint is ... or hint is types.NoneType:
        return "..." if hint is ... else "None"
    return getattr(hint, "__name__", str(hint))


def value_text(value):
    if value is ... or value is attrs.NOTHING:
        return "..."
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if inspect.isclass(value):
        return value.__name__
    text = repr(value).replace("'", '"')
    return "..." if text.startswith("<") or len(text) > 40 else text


def parameters(function):
    """The parameters without `self`, and with the real keywords in place of `**Unpack[...]`."""
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            (keywords,) = typing.get_args(each.annotation)
            received = inspect.signature(RECEIVERS[keywords]).parameters
            for name, hint in typing.get_type_hints(keywords).items():
                default = received[name].default if name in received else None
                yield inspect.Parameter(name, each.KEYWORD_ONLY, default=default, annotation=hint)
        elif each.name != "self":
            yield each


def call_text(head, function, tail, indent=""):
    """`head(parameters)tail`, with lines broken between parameters."""
    words, before = [], None
    for each in parameters(function):
        if before is each.POSITIONAL_ONLY and each.kind is not before:
            words.append("/")
        if each.kind is each.KEYWORD_ONLY and before not in (each.kind, each.VAR_POSITIONAL):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is EMPTY else f" = {value_text(each.default)}"
        words.append(f"{stars}{each.name}: {type_text(each.annotation)}{default}")
        before = each.kind
    if before is inspect.Parameter.POSITIONAL_ONLY:
        words.append("/")
    words[-1:] = ["".join(words[-1:]) + f"){tail}"]
    return wrapped([f"{word}," for word in words[:-1]] + words[-1:], f"{indent}{head}(", indent)


def wrapped(words, head, indent=""):
    """Lines of at most 100 columns, on which no word is split at its own spaces."""
    text = " ".join(word.replace(" ", "\0") for word in words)
    lines = textwrap.fill(
        text,
        100,
        initial_indent=head,
        subsequent_indent=indent + "    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace("\0", " ")


def function_text(name, function, indent=""):
    result = inspect.signature(function).return_annotation
    inner = inspect.unwrap(function)
    is_async = inspect.iscoroutinefunction(inner)
    tail = type_text(result)
    if inner is not function and typing.get_origin(result) is collections.abc.AsyncIterator:
        tail = tail.replace("AsyncIterator", "AsyncContextManager", 1)
    if inner is not function and typing.get_origin(result) is collections.abc.Iterator:
        tail = tail.replace("Iterator", "ContextManager", 1)
    head = f"async def {name}" if is_async else f"def {name}"
    return call_text(head, function, f" -> {tail}", indent)


def member_lines(kind, public):
    """The methods, properties and attributes that are not arguments, nor from a public parent."""
    is_scanner = kind.__name__ != "Scanner" and hasattr(kind, "scan_partition")
    fields = attrs.fields_dict(kind) if attrs.has(kind) else getattr(kind, "_fields", ())
    for owner in kind.__mro__:
        if not owner.__module__.startswith("ffscan") or (owner is not kind and owner in public):
            continue
        for name, member in vars(owner).items():
            if name.startswith("_") or name in fields or (is_scanner and name in SCANNER_HOOKS):
                continue
            if isinstance(member, property):
                yield f"    {name}: {type_text(inspect.signature(member.fget).return_annotation)}"
            elif isinstance(member, classmethod):
                yield "    @classmethod\n" + function_text(name, getattr(kind, name), "    ")
            elif callable(member):
                yield function_text(name, member, "    ")
            else:
                yield f"    {name}: {type_text(owner.__annotations__[name])}"


def signature_text(name, value, public):
    """What the page must show for a public name. `public` has all the public classes."""
    if inspect.isfunction(value):
        return function_text(name, value)
    if not inspect.isclass(value):
        return f"{name}: {type(value).__name__}"
    if issubclass(value, enum.Enum):
        return f"class {name}\n    " + ", ".join(value.__members__)
    if issubclass(value, Exception):
        head = f"class {name}({', '.join(each.__name__ for each in value.__bases__)})"
    elif name in MADE_BY_FFSCAN:
        head = f"class {name}"
    else:
        head = call_text(f"class {name}", value, "")
    return "\n".join([head, *member_lines(value, public)])
