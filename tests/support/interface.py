"""Reads the public names and signatures of a package from its source."""

import ast
import importlib
import inspect
from dataclasses import dataclass, field
from functools import cache

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class Signature:
    positional: list = field(default_factory=list)
    required: dict = field(default_factory=dict)
    """Every argument's name, and whether a caller must give it."""

    def breaks(self, old):
        """How a call that suited `old` could fail now."""
        gone = [name for name in old.required if name not in self.required]
        yield from (f"lost the argument {name}" for name in gone)
        if not gone and self.positional[: len(old.positional)] != old.positional:
            yield f"takes {self.positional}, not {old.positional}"
        for name, required in self.required.items():
            if required and not old.required.get(name):
                yield f"now requires {name}"


class Package:
    """The package `agent` in the folder `root`."""

    def __init__(self, root):
        self.modules = {
            ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
            for path in sorted(root.glob("agent/**/*.py"))
            if "gen" not in path.relative_to(root).parts
        }

    def breaks(self, old):
        """Each way in which code that uses the package `old` could fail with this one."""
        for module, path in old.modules.items():
            for name, node in _names(path).items():
                if _is_public(path, name, node):
                    was, now = old._find(module, name), self._find(module, name)
                    yield from _compare(f"{module}.{name}", was, now)

    def _find(self, module, name):
        """A Class, a Signature or VALUE, through any imports; None if there is no such name."""
        if f"{module}.{name}" in self.modules:
            return VALUE
        node = _names(self.modules[module]).get(name) if module in self.modules else None
        if isinstance(node, ast.ImportFrom):
            original = next(a.name for a in node.names if (a.asname or a.name) == name)
            return self._find(node.module, original) if node.module.startswith("agent") else VALUE
        if isinstance(node, ast.ClassDef):
            return self._class(module, node)
        return node and _kind(node)

    def _class(self, module, node):
        found = Class()
        for base in reversed(node.bases):
            if isinstance(parent := self._find(module, ast.unparse(base)), Class):
                found.members |= parent.members
        found.members |= dict.fromkeys(_attributes(node), VALUE)
        found.members |= {name: _kind(member) for name, member in _bound(node.body)}
        marks = " ".join(map(ast.unparse, [*node.decorator_list, *node.bases]))
        if "dataclass" in marks or "NamedTuple" in marks:
            inherited = found.members.get("__init__", Signature())
            found.members["__init__"] = _fields(node, inherited, "kw_only=True" in marks)
        found.members.setdefault("__init__", Signature())
        return found


class Imported(Package):
    """The package that this process runs. Each name is really imported from the path asked for."""

    def _find(self, module, name):
        try:
            value = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            return None
        is_code = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
        if not is_code or value.__module__ not in self.modules or "<" in value.__qualname__:
            return super()._find(module, name) or VALUE
        return super()._find(value.__module__, value.__name__)


@dataclass
class Class:
    members: dict = field(default_factory=dict)


VALUE = "a constant, an attribute or a property"


def _compare(name, was, now):
    if now is None:
        yield f"{name} is gone"
    elif type(was) is not type(now):
        yield f"{name} is another kind of thing"
    elif isinstance(was, Signature):
        yield from (f"{name} {how}" for how in now.breaks(was))
    elif isinstance(was, Class):
        for member, kind in was.members.items():
            if not member.startswith("_") or member.endswith("__"):
                yield from _compare(f"{name}.{member}", kind, now.members.get(member))


@cache
def _names(path):
    return dict(_bound(ast.parse(path.read_text()).body))


def _is_public(path, name, node):
    """Whether a module offers this name. One that it imports counts only if `__all__` lists it."""
    if not isinstance(node, ast.ImportFrom):
        return not name.startswith("_")
    listed = _names(path).get("__all__")
    return listed is not None and name in ast.literal_eval(listed.value)


def _bound(body):
    """Each name that these statements bind, with its statement."""
    for node in body:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, node) for alias in node.names)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from ((n.id, node) for n in ast.walk(target) if isinstance(n, ast.Name))


def _attributes(node):
    """The names that a class's methods set on `self`."""
    for part in ast.walk(node):
        is_set = isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)
        if is_set and ast.unparse(part.value) == "self":
            yield part.attr


def _kind(node):
    if not isinstance(node, FUNCTIONS):
        return VALUE
    if any(ast.unparse(mark).endswith(("property", ".setter")) for mark in node.decorator_list):
        return VALUE
    args = node.args
    positional = [arg.arg for arg in args.posonlyargs + args.args]
    needed = len(positional) - len(args.defaults)
    required = {name: place < needed for place, name in enumerate(positional) if name != "self"}
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        required[arg.arg] = default is None
    required |= {stars: False for stars, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}
    return Signature([name for name in positional if name != "self"], required)


def _fields(node, inherited, by_name):
    """The constructor that a dataclass or a named tuple gets."""
    made = Signature(list(inherited.positional), dict(inherited.required))
    for line in node.body:
        if not isinstance(line, ast.AnnAssign):
            continue
        name, value = line.target.id, ast.unparse(line.value) if line.value else ""
        by_name |= "KW_ONLY" in ast.unparse(line.annotation)
        if name == "_" or "ClassVar" in ast.unparse(line.annotation) or "init=False" in value:
            continue
        if not by_name and "kw_only=True" not in value and name not in made.positional:
            made.positional.append(name)
        made.required[name] = not value or (
            (value.startswith("field(") and "default" not in value)
            or (value.startswith("option(") and "optional=True" not in value)
        )
    return made
