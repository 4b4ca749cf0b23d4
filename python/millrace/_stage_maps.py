"""Spares a loop over a whole array the work that it cannot need.

An index that is such a loop's variable is always in bounds. And an output needs no clearing if the
loop sets every element, and nothing reads one. Compilers see neither, since the loop can pause.
"""

import ast
from typing import TYPE_CHECKING

import numba

from ._stage_checks import Program, checked_index
from ._stage_source import expression, names_written, walk

if TYPE_CHECKING:
    from ._stage import Stage


def measured_array(program: Program, node: ast.AST) -> ast.expr | None:
    """The array, if this only asks how large it is."""
    if isinstance(node, ast.Attribute) and node.attr in ("ndim", "shape", "size"):
        return node.value
    if isinstance(node, ast.Call) and program.is_call_of(node, len) and node.args:
        return node.args[0]
    return None


class Maps:
    """For the program's first function, which is the stage's own."""

    def __init__(self, program: Program, stage: "Stage") -> None:
        self._program, self._tree = program, program.functions[0].tree
        self._output = stage.output_name
        arrays = {stage.input_name, stage.output_name or stage.input_name}
        arrays -= names_written(self._tree.body)
        # Sets of arrays that have one dimension, and the same length.
        self._alike = [arrays] if stage.ratio == 1 else [{name} for name in arrays]

    def _is_length(self, node: ast.expr, array: str) -> bool:
        if isinstance(node, ast.Call) and self._program.is_call_of(node, len):
            return [ast.unparse(each) for each in node.args] == [array]
        first = checked_index(f"{array}.shape", 0, "0")
        return ast.unparse(node) in (f"{array}.size", f"{array}.shape[{first}]")

    def _covered(self, loop: ast.For) -> set[str]:
        """The arrays whose indices are just the values of the loop's variable."""
        if not isinstance(loop.target, ast.Name) or loop.target.id in names_written(loop.body):
            return set()
        counts = any(self._program.is_call_of(loop.iter, each) for each in (range, numba.prange))
        if not counts or not isinstance(loop.iter, ast.Call) or len(loop.iter.args) != 1:
            return set()
        for names in self._alike:
            if any(self._is_length(loop.iter.args[0], name) for name in names):
                return names
        return set()

    def drop_needless_checks(self) -> None:
        for loop in [node for node in walk(self._tree.body) if isinstance(node, ast.For)]:
            index = ast.unparse(loop.target)
            needless = {checked_index(name, 0, index) for name in self._covered(loop)}
            for node in walk(loop.body):
                if isinstance(node, ast.Subscript) and ast.unparse(node.slice) in needless:
                    node.slice = expression(f"_mr_unsigned({index})", node.lineno)

    def fills_output(self) -> bool:
        """Whether its last statement is a loop that sets all of the output, which nothing reads."""
        *before, loop, _, _ = self._tree.body  # the return that was added, and its mark
        output = self._output
        if not output or not isinstance(loop, ast.For) or output not in self._covered(loop):
            return False
        nodes = list(walk([*before, loop]))
        if any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in nodes):
            return False
        element = f"_mr_output({output})[{checked_index(output, 0, ast.unparse(loop.target))}]"
        stores = [
            node
            for node in walk(loop.body)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == element
        ]
        harmless = [each for store in stores for each in ast.walk(store.targets[0])]
        harmless += filter(None, (measured_array(self._program, node) for node in nodes))
        uses = (node for node in nodes if isinstance(node, ast.Name) and node.id == output)

        def always_stores(body: list[ast.stmt]) -> bool:
            return any(
                always_stores(node.body) and always_stores(node.orelse)
                if isinstance(node, ast.If)
                else node in stores
                for node in body
            )

        return all(use in harmless for use in uses) and always_stores(loop.body)
