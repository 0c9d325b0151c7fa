"""Works out, from their source, which of the user's statements can affect an import.

It goes by names alone, so it errs on the side of too many. Comments, layout and docstrings never
count.
"""

import ast
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
# A loop's later lines may run before its earlier ones, so it counts as one statement.
_INDIVISIBLE = (ast.For, ast.AsyncFor, ast.While, ast.Match)
_BLOCKS = ("body", "handlers", "orelse", "finalbody")
MODULE = ""  # the scope of the statements that run when a file is imported

# Names by which a statement changes what any later import sees.
_SETTERS = frozenset(
    {
        *("environ", "environb", "putenv", "unsetenv", "load_dotenv", "chdir"),
        *("sched_setaffinity", "simplefilter", "filterwarnings"),
    }
)
_SYS_LISTS = ("path", "modules", "meta_path")


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the head of a compound one."""

    node: ast.AST
    line: int
    nesting: str  # such as "/body/orelse"

    @property
    def text(self) -> str:
        return self.nesting + ast.dump(self.node)


class Outline:
    """One file's statements, by scope: `MODULE`, or the name of a top-level function or class."""

    def __init__(self, source: bytes) -> None:
        """Raises SyntaxError or ValueError if the source is not valid."""
        self.tree = ast.parse(source)
        self._definitions: dict[str, list[ast.stmt]] = {}
        self._module = list(_flatten(self.tree.body, "", self._set_aside))

    @property
    def scopes(self) -> list[str]:
        return [MODULE, *self._definitions]

    def statements(self, scope: str) -> list[Statement]:
        if scope == MODULE:
            return self._module
        return list(_flatten(self._definitions.get(scope, ()), "", None))

    def scope_at(self, line: int) -> str:
        for name, nodes in self._definitions.items():
            if any(node.lineno < line <= (node.end_lineno or 0) for node in nodes):
                return name
        return MODULE

    def is_class(self, scope: str) -> bool:
        return any(isinstance(node, ast.ClassDef) for node in self._definitions.get(scope, ()))

    def _set_aside(self, node: ast.stmt) -> None:
        self._definitions.setdefault(getattr(node, "name", ""), []).append(node)


class Prelude:
    """The user's code that may have run by the time of an import.

    That is each file's top level, and the functions, classes and constants that are named there, or
    in one of those. A scope that was on the stack counts only as far as it had got.
    """

    def __init__(
        self,
        outlines: Mapping[str, Outline],
        stack: Iterable[tuple[str, int]],
        all_stacks: Iterable[tuple[str, int]],
        is_standard: Callable[[str], bool],
    ) -> None:
        """`stack` has the files and lines of this import, and `all_stacks` also of earlier ones.

        `is_standard` tells the modules whose import affects no other.
        """
        self._outlines, self._is_standard = outlines, is_standard
        unfinished = {(file, outlines[file].scope_at(line)) for file, line in stack}
        self._names = {MODULE}
        self._last_lines: dict[tuple[str, str], float] = {}
        for file, line in sorted(all_stacks):
            self._names.add(scope := outlines[file].scope_at(line))
            if (file, scope) in unfinished and not outlines[file].is_class(scope):
                self._last_lines[file, scope] = line
        self._follow_names()

    def match(self, file: str, edited: Outline) -> dict[int, int] | int:
        """The new line of each of the file's statements, or else the line of the first change."""
        moves = {}
        for scope in dict.fromkeys([*self._outlines[file].scopes, *edited.scopes]):
            if scope in self._names:
                old = list(filter(self._counts, self._reached(file, scope)))
                new = list(filter(self._counts, edited.statements(scope)))
                if (file, scope) in self._last_lines:
                    del new[len(old) :]
                for before, after in zip(old, new, strict=False):
                    if before.text != after.text:
                        return after.line
                    moves[before.line] = after.line
                if len(old) != len(new):
                    return max(old, new, key=len)[min(len(old), len(new))].line
        return moves

    def _reached(self, file: str, scope: str) -> list[Statement]:
        last = self._last_lines.get((file, scope), math.inf)
        return [one for one in self._outlines[file].statements(scope) if one.line <= last]

    def _follow_names(self) -> None:
        unread = {(file, scope) for file, one in self._outlines.items() for scope in one.scopes}
        pending: list[Statement] = []
        count = 0
        while count != (count := len(self._names)):
            for file, scope in [key for key in unread if key[1] in self._names]:
                unread.remove((file, scope))
                pending += self._reached(file, scope)
            statements, pending = pending, []
            for statement in statements:
                if self._counts(statement):
                    self._names.update(_names_used(statement.node))
                else:
                    pending.append(statement)

    def _counts(self, statement: Statement) -> bool:
        match statement.node:
            case ast.Import() | ast.ImportFrom() as node:
                return not all(map(self._is_standard, modules_named(node)))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                calls = value and any(isinstance(node, ast.Call) for node in ast.walk(value))
                return bool(calls) or name in self._names
        return True


def modules_named(node: ast.AST) -> list[str]:
    """What an import statement may load. A relative name keeps its dots."""
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            package = "." * level + (module or "")
            prefix = f"{package}." if module else package
            return [package, *(prefix + alias.name for alias in names)]
    return []


def state_changes(outline: Outline, with_seeds: bool) -> dict[str, int]:
    """The statements that look as if they set a variable, `sys.path` or the like, with lines."""
    found = {}
    for node in ast.walk(outline.tree):
        is_simple = isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.Delete)
        if is_simple and _changes_state(node, with_seeds):
            found[ast.dump(node)] = getattr(node, "lineno", 0)
    return found


def _changes_state(node: ast.AST, with_seeds: bool) -> bool:
    match node:
        case ast.Subscript(_, _, ast.Load()) | ast.Attribute(_, "get"):
            return False  # this only reads
        case ast.Attribute(ast.Name("sys"), name, context):
            return name in _SYS_LISTS or not isinstance(context, ast.Load)
        case ast.Attribute(_, name) | ast.Name(name):
            if name in _SETTERS or (with_seeds and "seed" in name):
                return True
    return any(_changes_state(child, with_seeds) for child in ast.iter_child_nodes(node))


def _flatten(
    block: Sequence[ast.AST], nesting: str, set_aside: Callable[[ast.stmt], None] | None
) -> Iterator[Statement]:
    """The statements in order. With `set_aside`, that gets the definitions, which run only later.

    What does run at once is their decorators, and a class's lines other than its methods.
    """
    for node in block:
        line = getattr(node, "lineno", 0)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        if set_aside and isinstance(node, _DEFINITIONS):
            set_aside(node)
            yield from (Statement(one, one.lineno, nesting) for one in node.decorator_list)
            if isinstance(node, ast.ClassDef):
                yield from _flatten(node.body, f"{nesting}/class", lambda _: None)
            continue
        fields = [] if isinstance(node, _INDIVISIBLE) else [f for f in _BLOCKS if hasattr(node, f)]
        head = copy.copy(node) if fields else node
        for field in fields:
            setattr(head, field, [])
        yield Statement(head, line, nesting)
        for field in fields:
            yield from _flatten(getattr(node, field), f"{nesting}/{field}", set_aside)


def _names_used(node: ast.AST) -> Iterator[str]:
    """Strings count too, for `getattr` and registries, and so does a name that `as` replaces."""
    for part in ast.walk(node):
        match part:
            case ast.Name(name, ast.Load()) | ast.Attribute(_, name) | ast.alias(name, str()):
                yield name
            case ast.Constant(str(text)) if text.isidentifier():
                yield text
