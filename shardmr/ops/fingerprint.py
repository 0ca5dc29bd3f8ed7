"""Hash what an op computes, so that a rerun notices changed code.

This is a guard, not a proof: it sees neither installed libraries' code nor files that a function opens.
"""

import bisect
import dataclasses
import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

import xxhash

from shardmr.ops.base import Op
from shardmr.storage.commits import Code

_INSTALLED = tuple(
    {os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib", "purelib", "platlib")}
)
_CLASS_NOISE = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_MAX_DEPTH = 100
_OUR_TRANSFORMS = ("shardmr.image", "shardmr.text", "shardmr.audio", "shardmr.video")
# Our own code is hashed by name. An op states its id, and whatever else was renamed keeps its released name here.
_RELEASED_NAMES = {
    "Pipeline": "Branch",
    "RandomAccessPart": "Listed",
    "MemoryPart": "Kept",
    "duplicate_index": "namesakes",
    "shardmr.sources.torch_items": "shardmr.ops.torch_items",
    "shardmr.cli.commands.demo": "shardmr.cli.demo",
}


def is_users(module_name: str | None) -> bool:
    """Whether a module is the user's own source, and not something installed."""
    if not module_name or module_name.partition(".")[0] == "shardmr":
        return module_name is None
    module = sys.modules.get(module_name)
    if module is None or module_name == "__main__":
        return module_name not in sys.stdlib_module_names
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return isinstance(file, str) and file.endswith(".py") and not is_installed(file)


def has_user_code(op: Op) -> bool:
    """Whether it calls anything but shardmr's own functions and transforms."""
    fn = getattr(op, "fn", None)
    return op.runs_user_code and not str(getattr(fn, "__module__", "")).startswith(_OUR_TRANSFORMS)


def is_installed(path: str) -> bool:
    path = os.path.join(os.path.abspath(path), "")
    return path.startswith(_INSTALLED) or "/site-packages/" in path or "/dist-packages/" in path


def fingerprint(ops: Sequence[Op], version: object) -> Code:
    if version is not None:
        return ((f"version={version!r}", digest(str(version))),)
    return tuple((str(op), digest(op)) for op in ops)


def digest(value: Any) -> str:
    """A hash of a value's content, the same in every process."""
    hasher = _Hasher(xxhash.xxh3_64())
    hasher.add(value, 0)
    return hasher.state.hexdigest()


def content_hash(value: Any) -> bytes:
    """The same in 128 bits, for telling billions of values apart."""
    hasher = _Hasher(xxhash.xxh3_128())
    hasher.add(value, 0)
    return hasher.state.digest()


def _stable_id(code: Any, name: str) -> str:
    """What stands for a class or a function in a hash. `name` is its present one."""
    is_ours = str(code.__module__).startswith("shardmr.")
    return getattr(code, "stable_id", _RELEASED_NAMES.get(name, name)) if is_ours else name


class _Hasher:
    def __init__(self, state: Any) -> None:
        self.state = state
        self._path: set[int] = set()
        self._code_seen: dict[int, Any] = {}

    def add(self, value: Any, depth: int) -> None:
        if isinstance(value, bytes | bytearray | memoryview):
            self.state.update(b"%d:" % len(value))
            self.state.update(value)
        elif value is None or type(value) in (str, int, float, bool, complex) or _is_our_text(value):
            self.state.update(ascii(value).encode() + b",")
        elif id(value) in self._path or id(value) in self._code_seen or depth > _MAX_DEPTH:
            name = str(getattr(value, "__qualname__", "again"))
            self.add(_stable_id(value, name) if isinstance(value, type) else name, depth)
        else:
            if isinstance(value, types.FunctionType | type):
                self._code_seen[id(value)] = value
            self._path.add(id(value))
            self.state.update(b"(")
            for part in _parts(value):
                self.add(part, depth + 1)
            self.state.update(b")")
            self._path.discard(id(value))


def _is_our_text(value: Any) -> bool:
    return isinstance(value, str) and type(value).__module__.startswith("shardmr.")


def _parts(value: Any) -> Iterator[Any]:
    """What a value's content consists of."""
    kind = type(value)
    if kind in (list, tuple):
        yield from value
    elif kind is dict or isinstance(value, types.MappingProxyType):
        yield from value.items()
    elif isinstance(value, Set) and not isinstance(value, Mapping):
        yield from sorted(map(digest, value))
    elif isinstance(value, types.CodeType):
        yield from _code_parts(value)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, type):
        yield _stable_id(value, value.__qualname__)
        if is_users(value.__module__):
            yield value.__bases__
            yield {name: member for name, member in vars(value).items() if name not in _CLASS_NOISE}
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, functools.cached_property):
        yield value.func
    elif kind.__module__ == "functools" and hasattr(value, "__wrapped__"):
        yield value.__wrapped__
    elif kind.__module__.startswith("shardmr.") and hasattr(kind, "content_version"):
        yield value.content_version
    elif kind.__module__.startswith("shardmr.") and hasattr(value, "__dataclass_fields__"):
        # Arguments left at their defaults do not count, so a release can add one without disturbing reruns.
        yield _stable_id(kind, kind.__name__)
        for spec in dataclasses.fields(value):
            given = getattr(value, spec.name, spec.default)
            if spec.compare and given is not spec.default and not _equal(given, spec.default):
                yield from (spec.name, given)
    else:
        yield kind
        yield from _object_parts(value)


def _equal(value: Any, default: Any) -> bool:
    return isinstance(value, str | int | float | tuple) and type(value) is type(default) and value == default


def _function_parts(fn: types.FunctionType) -> Iterator[Any]:
    closure = []
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            closure.append(cell.cell_contents)
    if not is_users(fn.__globals__.get("__name__")):
        yield from (_stable_id(fn, fn.__module__), fn.__qualname__, closure)
        return
    yield from _code_parts(fn.__code__)
    yield from (fn.__defaults__, fn.__kwdefaults__, closure)
    names = sorted(set(_names(fn.__code__)))
    named = [(name, fn.__globals__[name]) for name in names if name in fn.__globals__ and not name.startswith("__")]
    yield named
    for module in [*closure, *(value for _, value in named)]:
        if isinstance(module, types.ModuleType) and is_users(module.__name__):
            yield [vars(module)[name] for name in names if name in vars(module) and not name.startswith("__")]


def _code_parts(code: types.CodeType) -> Iterator[Any]:
    """The instructions, with each constant in place of its number, so that a docstring or a comment changes nothing."""
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    instructions = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [step.offset for step in instructions]
    for step in instructions:
        yield step.opname
        if step.opname == "IMPORT_NAME":
            yield _source_of(step.argval)
        if step.opcode in dis.hasconst:
            yield code.co_consts[step.arg or 0]
        elif step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            yield bisect.bisect_left(offsets, step.argval)
        else:
            yield step.argval if isinstance(step.argval, str | int | tuple) else step.arg


def _source_of(name: str) -> str | None:
    """The syntax of one of the user's modules that a function imports when it runs. Nothing is imported here."""
    import ast
    from importlib.machinery import PathFinder

    path = None
    with suppress(OSError, ValueError, SyntaxError, ImportError):
        for part in name.split("."):
            spec = PathFinder.find_spec(part, path)
            if spec is None or part == "shardmr" or (spec.origin and is_installed(spec.origin)):
                return None
            path = list(spec.submodule_search_locations or [])
        with open(spec.origin or "" if spec else "", "rb") as file:
            return ast.dump(ast.parse(file.read()))
    return None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _object_parts(value: Any) -> list[Any]:
    """An object's state, as pickle sees it. One that cannot be pickled, such as a lock, counts by its class alone."""
    torch = sys.modules.get("torch")
    with suppress(Exception):
        if torch and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1)
            return [str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()]
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        if type(value).__module__.startswith("shardmr.") and isinstance(state := reduced[2], dict):
            return [reduced[1], {_RELEASED_NAMES.get(name, name): state[name] for name in state}, *reduced[3:]]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
    with suppress(Exception):
        return [value.pattern, value.flags]  # a regular expression
    return [getattr(value, "__name__", None)]
