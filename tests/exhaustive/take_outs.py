"""The clauses of `ffscan/state/_rule.py`, found in its syntax tree, and the rule without each.

A clause is an operand of `and`, `&` or `|`, what is subtracted, an update of a set, a field that is
carried over, a part of a compared tuple, a guard that refuses, or a function's whole answer.
"""

import ast
import contextlib
import copy
import inspect
import tomllib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pytest

from ffscan.state import _rule
from tests.exhaustive.explore import Counterexample
from tests.exhaustive.menus import MENUS
from tests.exhaustive.scripts import SCRIPTS

RECORD = tomllib.loads(Path(__file__).with_name("clauses.toml").read_text())

_TRUE, _FALSE = ast.Constant(True), ast.Constant(False)


def _removals(node: ast.AST) -> Iterator[tuple[ast.AST, dict | ast.AST]]:
    """Each clause directly in `node`, with new fields for `node` or else with its replacement."""

    def each_of(field: str) -> Iterator[tuple[ast.AST, dict]]:
        parts = getattr(node, field)
        for part in parts:
            yield part, {field: [other for other in parts if other is not part]}

    match node:
        case ast.BoolOp(op=ast.And(), values=values):
            for part in values:
                yield part, {"values": [_TRUE if each is part else each for each in values]}
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr(), left=left, right=right):
            yield left, right
            yield right, left
        case ast.BinOp(op=ast.Sub(), left=left, right=right):
            yield right, left
        case ast.AugAssign():
            yield node, ast.Pass()
        case ast.Call(func=ast.Attribute(attr="evolve")):
            yield from each_of("keywords")
        case ast.SetComp(elt=ast.Tuple(elts=parts)):
            for part in parts:
                yield part, {"elt": ast.Tuple([p for p in parts if p is not part], ast.Load())}
        case ast.If(test=ast.Compare(ops=[ast.NotEq()]), body=[ast.Return()]):
            yield node.test, {"test": _FALSE}
        case ast.If(test=ast.BoolOp(op=ast.Or(), values=values), body=[ast.Return(value=answer)]):
            if "ALL_SLOTS" not in ast.unparse(answer):
                for part in values:
                    rest = [_FALSE if each is part else each for each in values]
                    yield part, {"test": ast.BoolOp(ast.Or(), rest)}
        case ast.Return(value=ast.Compare(ops=[operator])):
            # Evidence is an equality, and what exceeds a limit calls for more of it.
            yield node.value, {"value": _FALSE if isinstance(operator, ast.Gt) else _TRUE}


def _without(function: ast.FunctionDef, node: ast.AST, change: dict | ast.AST) -> ast.Module:
    if isinstance(change, dict):
        change = type(node)(**{**dict(ast.iter_fields(node)), **change})
    mutated = copy.deepcopy(function, {id(node): change})
    return ast.fix_missing_locations(ast.Module([mutated], []))


def _clauses() -> dict[str, ast.Module]:
    found = {}
    for function in ast.parse(inspect.getsource(_rule)).body:
        if isinstance(function, ast.FunctionDef):
            for node in (node for statement in function.body for node in ast.walk(statement)):
                for clause, change in _removals(node):
                    name = f"{function.name}: {ast.unparse(clause)}"
                    while name in found:
                        name += " (again)"
                    found[name] = _without(function, node, change)
    return found


CLAUSES = _clauses()


@contextlib.contextmanager
def taken_out(clause: str) -> Iterator[None]:
    functions = {}
    exec(compile(CLAUSES[clause], "<the rule, less a clause>", "exec"), vars(_rule), functions)
    with mock.patch.multiple(_rule, **functions):
        yield


def require_a_failure(clause: str) -> None:
    name, moves = RECORD["needed"][clause]
    menu = (MENUS | SCRIPTS)[name]
    assert moves <= menu.large, "the whole rule is not checked that far"
    with taken_out(clause), pytest.raises(Counterexample):
        menu.explore(moves, to_the_end=1)
