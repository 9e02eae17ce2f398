"""Finds circles of imports, and uses of one package's private names by another.

`lint-imports` orders the packages. It reads neither stubs nor imports by string, so this reads
the source itself. To list the faults of this checkout, run `python tests/structure.py`.
"""

import ast
import re
import sys
import tomllib
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from itertools import product
from pathlib import Path

EXTENSIONS = {"checking", "mpi", "simulation", "metering", "memory"}
# Ends a line that imports another library by a variable, or uses another library's private name.
OUTSIDE = "# outside starloom"
_IMPORTERS = {"import_module", "__import__", "resolve_name", "run_module"}


def _is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_", "_core")


def _package_of(module):
    """A private module at the top, such as `_signals`, belongs to its public namesake."""
    return [*module.split("."), ""][1].lstrip("_")


def _is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def _called(node):
    """The last part of the name of what `node` calls, if it is a call."""
    function = getattr(node, "func", None)
    return getattr(function, "id", None) or getattr(function, "attr", None)


class Module:
    def __init__(self, path, source):
        parts = path.relative_to(source).with_suffix("").parts
        self.name = ".".join(parts).removesuffix(".__init__")
        self.parent = ".".join(parts[:-1])
        self.package = _package_of(self.name)
        text = path.read_text()
        self.lines = text.split("\n")
        self.nodes = list(ast.walk(ast.parse(text)))

    @cached_property
    def strings(self):
        constants = (node.value for node in self.nodes if isinstance(node, ast.Constant))
        return {value for value in constants if isinstance(value, str)}

    def is_outside(self, node):
        return self.lines[node.lineno - 1].endswith(OUTSIDE)

    def definitions(self):
        """The names of its functions, classes, variables and objects' attributes."""
        for node in self.nodes:
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    yield node.name
                case ast.Attribute(ctx=ast.Store()) if _is_self(node.value):
                    yield node.attr
            if isinstance(node, ast.Module | ast.ClassDef):
                for line in node.body:
                    targets = getattr(line, "targets", [getattr(line, "target", None)])
                    yield from (target.id for target in targets if isinstance(target, ast.Name))

    def attributes(self):
        for node in self.nodes:
            if isinstance(node, ast.Attribute) and not self.is_outside(node):
                yield node.attr
            elif _called(node) in ("getattr", "setattr", "hasattr", "delattr", "attrgetter"):
                if self.is_outside(node):
                    continue
                constants = (a.value for a in node.args[:2] if isinstance(a, ast.Constant))
                yield from (value for value in constants if isinstance(value, str))

    def spellings(self, node):
        """What a name may be. A variable in it stands for each string that this file holds."""
        match node:
            case ast.Constant():
                return {node.value}
            case ast.Name("__name__"):
                return {self.name}
            case ast.Name("__package__"):
                return {self.parent}
            case ast.FormattedValue():
                return self.spellings(node.value)
            case ast.JoinedStr():
                return {"".join(parts) for parts in product(*map(self.spellings, node.values))}
        return {string for string in self.strings if re.fullmatch(r"[\w.]+", string)}

    def imports(self, known):
        """Dotted names, which may end in an attribute. None for one that can't be worked out."""
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), self.parent)
                yield from (f"{base}.{alias.name}" for alias in node.names)
            elif _called(node) in _IMPORTERS and not self.is_outside(node):
                name = node.args[0] if node.args else None
                if isinstance(name, ast.Constant):
                    yield resolve_name(name.value, self.parent)
                elif isinstance(name, ast.JoinedStr):
                    yield from self.spellings(name) & known or [None]
                else:
                    yield None
        for string in self.strings:  # as in an entry point
            if re.fullmatch(r"starloom[\w.]*:[\w.]+", string):
                yield string.replace(":", ".")


def _loaded(name, importer, known):
    """The module that `name` lies in, and those above it that `importer` is not inside of."""
    parts = name.split(".")
    prefixes = (".".join(parts[:n]) for n in range(1, len(parts) + 1))
    *above, module = [prefix for prefix in prefixes if prefix in known]
    outer = {package for package in above if not f"{importer}.".startswith(f"{package}.")}
    return {module, *outer} - {importer}


def _circles(graph):
    """Reports a circle, cuts it, and looks again."""
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            circle = error.args[1][:0:-1]
        start = circle.index(min(circle))
        circle = circle[start:] + circle[: start + 1]
        yield "circle: " + " -> ".join(circle)
        graph[circle[-2]].remove(circle[-1])


def _native_imports(root):
    """Each extension's name, and what one of its C++ files imports. None for a variable."""
    call = re.compile(r'(?:\bimport_|PyImport_Import\w*)\(\s*(?:"([\w.]*)")?')
    added = re.compile(r"add_extension\((\w+) ([\w/]+) native/(\w+)/")
    extensions = {
        sources: f"{package.replace('/', '.')}.{name}"
        for name, package, sources in added.findall((root / "CMakeLists.txt").read_text())
        if name != "_core"
    }
    for path in (root / "native").rglob("*.[ch]pp"):
        extension = extensions.get(path.parent.name, "starloom._core.native")
        yield from ((extension, name or None) for name in call.findall(path.read_text()))


def _import_faults(modules, entry_points, native_imports):
    known = {module.name for module in modules}
    imports = list(native_imports)
    for module in modules:
        names = list(module.imports(known))
        for group in module.strings & entry_points.keys():
            names += [target.replace(":", ".") for target in entry_points[group].values()]
        imports += [(module.name, name) for name in names]
    graph = defaultdict(set)
    for importer, name in imports:
        if name is None:
            yield f"{importer} imports by a name that can't be worked out"
        elif name.split(".")[0] == "starloom":
            graph[importer] |= _loaded(name, importer, known)
            own, other = _package_of(importer), _package_of(name)
            if own != other and any(map(_is_private, name.split("."))):
                yield f"{importer} imports the private {name}"
            if own == "runtime" and other in EXTENSIONS:
                yield f"{importer} names the extension {other}"
    yield from _circles({name: sorted(graph[name]) for name in sorted(graph)})


def _attribute_faults(modules):
    """Types are not known here, so a name passes in each package that defines one like it."""
    owners = defaultdict(set)
    for module in modules:
        for name in filter(_is_private, module.definitions()):
            owners[name].add(module.package)
    for module in modules:
        for name in owners.keys() & set(module.attributes()):
            if module.package not in owners[name]:
                yield f"{module.name} uses another package's private {name}"


def _subclass_faults(modules):
    """A subclass may neither use nor override the private names of another package's class."""
    classes = {}
    for module in modules:
        for node in (node for node in module.nodes if isinstance(node, ast.ClassDef)):
            inside = list(ast.walk(node))
            names = {n.attr for n in inside if isinstance(n, ast.Attribute) and _is_self(n.value)}
            names |= {n.name for n in node.body if isinstance(n, ast.FunctionDef)}
            classes[f"{module.name}.{node.name}"] = module, node, set(filter(_is_private, names))
    for module, node, names in classes.values():
        statements = (each for each in module.nodes if isinstance(each, ast.ImportFrom))
        imported = {a.asname or a.name: f"{s.module}.{a.name}" for s in statements for a in s.names}
        for base in node.bases:
            path = imported.get(ast.unparse(base).partition("[")[0])
            if path in classes and _package_of(path) != module.package:
                for name in names & classes[path][2]:
                    yield f"{module.name} uses another package's private {name}"


def _runtime_faults(modules):
    for module in (module for module in modules if module.package == "runtime"):
        fields = ("id", "attr", "arg", "name")
        names = {getattr(node, field, None) for node in module.nodes for field in fields}
        words = {name.strip("_").lower() for name in names | module.strings if name}
        for extension in EXTENSIONS & {word.removeprefix("starloom.") for word in words}:
            yield f"{module.name} names the extension {extension}"


def faults(root):
    """One line for each fault of the checkout at `root`."""
    source = root / "src"
    paths = [path for path in source.glob("starloom/**/*") if path.suffix in (".py", ".pyi")]
    modules = [Module(path, source) for path in paths]
    entry_points = {}
    with suppress(FileNotFoundError, KeyError):
        project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
        entry_points = project["entry-points"]
    found = set(_import_faults(modules, entry_points, _native_imports(root)))
    found.update(_attribute_faults(modules), _subclass_faults(modules), _runtime_faults(modules))
    return sorted(found)


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parents[1])) or None)
