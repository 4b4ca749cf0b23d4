"""Rewrites a stage's outermost loops so that they can pause, and so that lanes share a prange.

Each such loop has a number from 1. To pause, it saves the variables that are still needed in the
frame, notes its number there, and returns. The next call skips all that comes before that loop, and
restores them.

Every lane runs the code before a prange loop, and gets the same values. The loop's counter goes a
round of all lanes at a time. So lanes pause together, and one copy of the variables does for all.
"""

import ast
from typing import TypeAlias

import numba

from ._stage_checks import Program, checked_index
from ._stage_frame import Outcome, Word
from ._stage_maps import measured_array
from ._stage_source import branch, endless, expression, names_written, show, statements, walk

Body: TypeAlias = list[ast.stmt]

_TURNS = 256  # of a loop between pauses, unless it holds another loop
_ENDINGS = ast.Break | ast.Continue | ast.Raise | ast.Return


def _names_read(node: ast.AST) -> set[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    reads_target = isinstance(node, ast.AugAssign)
    return {name.id for name in names if reads_target or isinstance(name.ctx, ast.Load)}


def _needs(body: Body, bound: set[str]) -> set[str]:
    """The variables that it may read before it sets them. Adds those it always sets to `bound`."""
    needs = set()
    for node in body:
        if isinstance(node, ast.If):
            needs |= _names_read(node.test) - bound
            arms = [(arm, set(bound)) for arm in (node.body, node.orelse)]
            for arm, names in arms:
                needs |= _needs(arm, names)
            onward = [names for arm, names in arms if not (arm and isinstance(arm[-1], _ENDINGS))]
            bound |= set.intersection(*onward) if onward else set()
        elif isinstance(node, ast.For):
            needs |= (_names_read(node.iter) | _names_read(node.target)) - bound
            needs |= _needs(node.body, bound | names_written([node.target]))
        elif isinstance(node, ast.While):  # whose test is in its body by now
            needs |= _needs(node.body, set(bound))
        else:
            needs |= _names_read(node) - bound
            bound |= names_written([node])
    return needs


def _sets(body: Body) -> dict[type | None, set[str]]:
    """The variables that it may have set, for each way of leaving it: None is by its end."""
    ways: dict[type | None, set[str]] = {None: set()}
    for node in body:
        if None not in ways:
            break
        inner: list[dict[type | None, set[str]]] = [{None: names_written([node])}]
        if isinstance(node, ast.If):
            inner = [_sets(node.body), _sets(node.orelse)]
        elif isinstance(node, ast.For | ast.While):
            names = _sets_before_next_turn(node.body) | _sets(node.body).get(ast.Break, set())
            targets = [node.target] if isinstance(node, ast.For) else []
            inner = [{None: names | names_written(targets)}]
        elif isinstance(node, _ENDINGS):
            inner = [{type(node): set()}]
        so_far = ways.pop(None)
        for way, names in (item for each in inner for item in each.items()):
            ways[way] = ways.get(way, set()) | so_far | names
    return ways


def _sets_before_next_turn(body: Body) -> set[str]:
    ways = _sets(body)
    return ways.get(None, set()) | ways.get(ast.Continue, set())


class Loops:
    """Rewrites the program's first function. `output` names its array to fill, if it has one."""

    def __init__(self, program: Program, output: str | None) -> None:
        self._program = program
        self._refuse = program.functions[0].source.refuse
        self._count = 0
        tree = program.functions[0].tree
        self._variables = names_written(tree.body)
        self.is_shared = self._check_prange(tree, output)

    def rewrite(self) -> None:
        tree = self._program.functions[0].tree
        head = f"_mr_resume = _mr_frame[{Word.RESUMED_LOOP}]"
        parameters = {each.arg for each in tree.args.args}
        tree.body = statements(head, tree.lineno) + self._block(tree.body, parameters, [])

    # ---- What keeps a prange free of races ----

    def _check_prange(self, tree: ast.FunctionDef, output: str | None) -> bool:
        loop = tree.body[-3]  # before the return that was added, and its mark
        is_shared = isinstance(loop, ast.For) and self._program.is_call_of(loop.iter, numba.prange)
        allowed = loop.iter if isinstance(loop, ast.For) else None
        for function in self._program.functions:
            for node in ast.walk(function.tree):
                if self._program.is_call_of(node, numba.prange) and node is not allowed:
                    reason = "a prange loop must be the last statement of the stage's own function"
                    raise function.source.refuse(node, reason)
        if isinstance(loop, ast.For) and is_shared:
            self._check_independence(loop)
            self._check_output(tree, loop, output)
        return is_shared

    def _check_independence(self, loop: ast.For) -> None:
        def check_exits(node: ast.AST, is_nested: bool) -> None:
            if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not is_nested):
                raise self._refuse(node, "a prange loop cannot be left early; use range")
            for child in ast.iter_child_nodes(node):
                check_exits(child, is_nested or isinstance(node, ast.For | ast.While))

        for statement in loop.body:
            check_exits(statement, False)
        written = names_written(loop.body)
        if not isinstance(loop.target, ast.Name) or loop.target.id in written:
            raise self._refuse(loop, "a prange loop needs one variable, which it does not change")
        if carried := sorted(_needs(loop.body, set()) & written):
            reason = f"a prange loop cannot carry {carried[0]} from one turn to the next; use range"
            raise self._refuse(loop, reason)

    def _check_output(self, tree: ast.FunctionDef, loop: ast.For, output: str | None) -> None:
        """Its size may be read anywhere. Its elements belong each to one turn of the loop."""
        safe: list[ast.AST | None] = [measured_array(self._program, n) for n in ast.walk(tree)]
        own_index = checked_index(str(output), 0, ast.unparse(loop.target))
        for node in walk(loop.body):
            if isinstance(node, ast.Subscript) and ast.unparse(node.slice) == own_index:
                safe += ast.walk(node)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id == output and node not in safe:
                element = f"{output}[{ast.unparse(loop.target)}]"
                reason = f"with prange, a stage can use only {element}, and only in that loop"
                raise self._refuse(node, f"{reason}; use range, or loop over {output}")

    # ---- Pausing ----

    # Each of these gets the variables that may be `known` before it, and the code `after` it.

    def _block(self, body: Body, known: set[str], after: Body) -> Body:
        done: Body = []
        for at, node in enumerate(body):
            first, rest = self._count + 1, body[at + 1 :] + after
            known_after = known | _sets([node]).get(None, set())
            if isinstance(node, ast.If):
                node = self._branch(node, known, rest)
            elif isinstance(node, ast.While):
                node = self._pausing(self._some_turns(node), known, rest)
            elif isinstance(node, ast.For):
                *setting, node = self._counted(node, known, rest)
                done += setting
            if self._count >= first:
                done = [branch(f"_mr_resume < {first}", done, [], node.lineno)]
            done.append(node)
            known = known_after
        return done

    def _branch(self, node: ast.If, known: set[str], after: Body) -> ast.stmt:
        first = self._count
        body = self._block(node.body, known, after)
        middle = self._count
        orelse = self._block(node.orelse, known, after)
        if self._count == first:
            return node
        test = f"_mr_resume <= {middle} if _mr_resume else _mr_truth({show(node.test)})"
        return branch(test, body, orelse, node.lineno)

    def _counted(self, loop: ast.For, known: set[str], after: Body) -> Body:
        """An iterator cannot be saved, so the loop counts. It follows what sets it up.

        The turns between two pauses are a plain inner loop, which compilers make quick.
        """
        name, line = f"_mr_loop_{self._count + 1}", loop.lineno
        setting: list[str] = []
        length, item = self._items(loop.iter, name, setting)
        setting.append(f"{name}_end = {length}; {name}_at = 0")
        before = statements("\n".join(setting), line)
        self._variables |= names_written(before)
        lane, width = "0", "1"
        if self._program.is_call_of(loop.iter, numba.prange):
            lane, width = f"_mr_frame[{Word.LANE}]", f"_mr_frame[{Word.WIDTH}]"
        text = f"""
_mr_next = {name}_at + {lane}
{name}_at += _mr_min({self._turns(loop.body)} * {width}, {name}_end - {name}_at)
while True:
    if _mr_next >= {name}_at:
        _mr_is_left = False
        break
    _mr_turn = _mr_natural(_mr_next)
    _mr_next += {width}
    _mr_is_left = True
    {show(loop.target)} = {item}
if _mr_is_left or {name}_at >= {name}_end:
    break
"""
        body = statements(text, line)
        assert isinstance(body[2], ast.While)
        body[2].body += loop.body
        return [*before, self._pausing(body, known | names_written(before), after)]

    def _some_turns(self, loop: ast.While) -> Body:
        """Its turns between two pauses."""
        text = f"""
_mr_turns = {self._turns(loop.body)}
while True:
    if _mr_turns == 0:
        _mr_is_left = False
        break
    _mr_turns -= 1
    _mr_is_left = True
if _mr_is_left:
    break
"""
        body = statements(text, loop.lineno)
        assert isinstance(body[1], ast.While)
        body[1].body += loop.body
        return body

    def _turns(self, body: Body) -> int:
        """How many to take between pauses."""
        return 1 if self._program.has_loop(body) else _TURNS

    def _items(self, node: ast.expr, name: str, setting: list[str]) -> tuple[str, str]:
        """Expressions for its length, and for the item at `_mr_turn`."""

        def keep(text: str) -> str:
            setting.append(f"{name}_{len(setting)} = {text}")
            return f"{name}_{len(setting) - 1}"

        def integer(value: ast.expr) -> str:
            return (
                show(value) if show(value)[1:-1].isdigit() else keep(f"_mr_integer({show(value)})")
            )

        is_call_of = self._program.is_call_of
        given = node.args if isinstance(node, ast.Call) else []
        if (is_call_of(node, range) or is_call_of(node, numba.prange)) and 1 <= len(given) <= 3:
            zero, one = expression("0", 0), expression("1", 0)
            three = [zero, *given, one] if len(given) == 1 else [*given, one][:3]
            start, step = integer(three[0]), integer(three[2])
            length = f"_mr_len(_mr_range({start}, _mr_integer({show(three[1])}), {step}))"
            return length, f"{start} + _mr_turn * {step}"
        if is_call_of(node, enumerate) and 1 <= len(given) <= 2:
            length, item = self._items(given[0], name, setting)
            return length, f"({integer(given[1]) if given[1:] else 0} + _mr_turn, {item})"
        if is_call_of(node, zip) and given:
            lengths, items = zip(*(self._items(each, name, setting) for each in given), strict=True)
            return f"_mr_min({lengths[0]}, {', '.join(lengths)})", f"({', '.join(items)},)"
        is_fixed = isinstance(node, ast.Name) and node.id not in self._variables
        sequence = show(node) if is_fixed else keep(show(node))
        return f"_mr_len({sequence})", f"{sequence}[_mr_turn]"

    def _pausing(self, body: Body, known: set[str], after: Body) -> ast.stmt:
        """Pauses after each run of the body that does not break."""
        self._count += 1
        line = body[0].lineno
        known = (known | _sets_before_next_turn(body)) & self._variables
        needed = (_needs(body, set()) | _needs(after, set())) & known
        kept = f"({''.join(f'{name}, ' for name in sorted(needed))})"
        pause = f"""
if not _mr_resume:
    _mr_save(_mr_frame, {kept})
    _mr_frame[{Word.PAUSED_LOOP}] = {self._count}
    return {Outcome.PAUSED}
{kept} = _mr_restore(_mr_frame, {kept})
_mr_resume = 0
"""
        # The body comes first, since Numba must meet a variable's assignment before any use.
        work = branch("not _mr_resume", body, [], line)
        return endless([work, *statements(pause, line)], line)
