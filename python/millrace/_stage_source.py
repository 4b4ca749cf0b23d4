"""Finds a function's source, and builds the pieces of syntax that are added to it."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import TypeVar

from ._errors import InvalidError

Node = TypeVar("Node", bound=ast.AST)


class Source:
    """A function, and its file's text as that was when this was made."""

    def __init__(self, function: FunctionType, beside: "Source | None" = None) -> None:
        self.function = function
        self.name, self.path = function.__code__.co_name, function.__code__.co_filename
        self.first_line = function.__code__.co_firstlineno
        if beside and beside.path == self.path:
            self.lines: list[str] = beside.lines
        else:
            linecache.checkcache(self.path)
            self.lines = linecache.getlines(self.path, function.__globals__)

    def parse(self) -> ast.FunctionDef:
        try:
            tree = ast.parse("".join(self.lines))
        except SyntaxError:
            tree = ast.Module([], [])
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == self.name:
                decorators = [each.lineno for each in node.decorator_list]
                if min([node.lineno, *decorators]) == self.first_line:
                    return node
        raise InvalidError(
            f"cannot find the source of {self.name} in {self.path}; write it with def, in a file "
            "or a notebook, and import it again if the file has changed"
        )

    def has_line(self, line: int) -> bool:
        return self.first_line <= line <= (self.parse().end_lineno or line)

    def quote(self, line: int) -> str:
        """As a traceback shows it."""
        text = self.lines[line - 1].strip() if 0 < line <= len(self.lines) else ""
        return f'  File "{self.path}", line {line}, in {self.name}\n    {text}'

    def refuse(self, node: ast.AST, reason: str) -> InvalidError:
        return InvalidError(f"{reason}\n{self.quote(getattr(node, 'lineno', self.first_line))}")


def place(node: Node, line: int) -> Node:
    """Gives it that line, so that Numba's errors name the user's."""
    for each in ast.walk(node):
        vars(each).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return node


def statements(text: str, line: int) -> list[ast.stmt]:
    return place(ast.parse(text), line).body


def expression(text: str, line: int) -> ast.expr:
    return place(ast.parse(text, mode="eval"), line).body


def branch(test: str, body: list[ast.stmt], orelse: list[ast.stmt], line: int) -> ast.If:
    node = place(ast.If(expression(test, line), [], []), line)
    node.body, node.orelse = body, orelse
    return node


def endless(body: list[ast.stmt], line: int) -> ast.While:
    node = place(ast.While(expression("True", line), [], []), line)
    node.body = body
    return node


def show(node: ast.AST) -> str:
    """Text that can stand anywhere in an expression."""
    return f"({ast.unparse(node)})"


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (each for node in nodes for each in ast.walk(node))


def names_written(nodes: Iterable[ast.AST]) -> set[str]:
    names = (each for each in walk(nodes) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}
