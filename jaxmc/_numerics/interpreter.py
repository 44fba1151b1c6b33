"""Runs a traced program in NumPy, one operation at a time, which takes no compilation."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jaxmc._numerics.primitives import RULES, Function, is_tall, require, unchanged

_TYPES = {np.dtype(name) for name in ("bool", "int32", "int64", "uint32", "float32", "float64")}
# The parameter that holds the program of each kind of call.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class Exhausted(Exception):
    """The call needs more operations than it was allowed."""


class Interpreter:
    """A closed jaxpr, ready to run.

    Raises:
        NotImplementedError: if an operation has no rule.
    """

    def __init__(self, program: Any) -> None:
        self.program, self._account = program, _Account()
        self._block = _Block(program, 0, self._account)

    def run(self, leaves: Sequence[Any], allowed: float) -> tuple[list[np.ndarray], int]:
        """The flat results, and the number of operations that they took.

        Raises:
            Exhausted: as soon as that number is more than is allowed.
        """
        self._account.spent, self._account.allowed = 0, allowed
        with np.errstate(all="ignore"):
            results = self._block.given()(*map(_value, leaves, self.program.in_avals))
        return [np.array(result, order="C") for result in results], self._account.spent


class _Account(threading.local):
    spent: int
    allowed: float

    def charge(self, operations: int) -> None:
        self.spent += operations
        if self.spent > self.allowed:
            raise Exhausted


class _Step(NamedTuple):
    """An operation on slots. Those in `last` are emptied after it."""

    function: Function
    reads: list[int]
    writes: list[int]
    returns_several: bool
    last: set[int]


class _Block:
    """A jaxpr as a list of steps, with its calls written out. What depends only on the first
    `fixed` arguments is computed once, and not in every turn of a loop."""

    def __init__(self, closed: Any, fixed: int, account: _Account) -> None:
        self._account, self._fixed, self._arguments = account, fixed, len(closed.in_avals)
        self._slots: list[Any] = [None] * self._arguments
        self._varying = set(range(fixed, self._arguments))
        self._once: list[_Step] = []
        self._each_turn: list[_Step] = []
        self._results = self._write_out(closed, range(self._arguments))
        needed = set(self._results)
        self._each_turn = _pruned(self._each_turn, needed)
        self._once = _pruned(self._once, needed)

    def given(self, *fixed: Any) -> Callable[..., list[Any]]:
        """The function of the other arguments."""
        start = [*fixed, *self._slots[self._fixed :]]
        self._account.charge(len(self._once))
        _run(self._once, start)

        def turn(*arguments: Any) -> list[Any]:
            self._account.charge(len(self._each_turn) + 1)
            values = start.copy()
            values[self._fixed : self._arguments] = arguments
            _run(self._each_turn, values)
            return [values[at] for at in self._results]

        return turn

    def _slot(self, value: Any = None) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _write_out(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        """Adds the jaxpr's operations on these slots, and gives the slots of its results."""
        jaxpr = closed.jaxpr
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            slots[var] = self._slot(_value(value, var.aval))

        def slot(atom: Any) -> int:
            literal = isinstance(atom, core.Literal)
            return self._slot(_value(atom.val, atom.aval)) if literal else slots[atom]

        for equation in jaxpr.eqns:
            require(equation.outvars and not equation.effects)
            reads = list(map(slot, equation.invars))
            if key := _CALLS.get(equation.primitive.name):
                writes = self._write_out(equation.params[key], reads)
            elif (function := self._function(equation)) is unchanged:
                writes = reads
            else:
                writes = [self._slot() for _ in equation.outvars]
                step = _Step(function, reads, writes, equation.primitive.multiple_results, set())
                if self._varying.isdisjoint(reads):
                    self._once.append(step)
                else:
                    self._each_turn.append(step)
                    self._varying.update(writes)
            slots.update(zip(equation.outvars, writes, strict=True))
        return list(map(slot, jaxpr.outvars))

    def _function(self, equation: Any) -> Function:
        name = equation.primitive.name
        require(all(var.aval.dtype in _TYPES for var in (*equation.invars, *equation.outvars)))
        rule = functools.partial(_LOOPS[name], self._account) if name in _LOOPS else RULES.get(name)
        if rule is None:
            raise NotImplementedError(name)
        params = {key: value for key, value in equation.params.items() if value is not None}
        try:
            function = rule(equation, **params)
        except TypeError as error:
            raise NotImplementedError(f"{name} with {', '.join(params)}") from error
        several = equation.primitive.multiple_results
        if several or function is unchanged or not is_tall(equation.outvars[0].aval.shape):
            return function
        return lambda *operands: np.asfortranarray(function(*operands))


def _pruned(steps: list[_Step], needed: set[int]) -> list[_Step]:
    """The steps that lead to the needed slots, with their `last`. What they read joins `needed`."""
    kept = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.writes):
            kept.append(step._replace(last=set(step.reads) - needed))
            needed.update(step.reads)
    return kept[::-1]


def _run(steps: list[_Step], values: list[Any]) -> None:
    read = values.__getitem__
    for function, reads, writes, returns_several, last in steps:
        found = function(*map(read, reads))
        if returns_several:
            for at, value in zip(writes, found, strict=True):
                values[at] = value
        else:
            values[writes[0]] = found
        for at in last:
            values[at] = None


def _while(
    account: _Account,
    equation: Any,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> Function:
    # Under `vmap` each lane may have a condition of its own.
    require(not cond_jaxpr.out_avals[0].shape)
    cond = _Block(cond_jaxpr, cond_nconsts, account)
    body, count = _Block(body_jaxpr, body_nconsts, account), cond_nconsts + body_nconsts

    def loop(*operands: Any) -> Any:
        goes_on, turn = cond.given(*operands[:cond_nconsts]), None
        state: Any = operands[count:]
        while goes_on(*state)[0]:
            turn = turn or body.given(*operands[cond_nconsts:count])
            state = turn(*state)
        return state

    return loop


def _scan(
    account: _Account,
    equation: Any,
    jaxpr: Any,
    length: int,
    reverse: bool,
    unroll: int,
    **layout: Any,
) -> Function:
    def unstacked(outer: Any, inner: Any) -> int:
        return sum(var.aval.shape == aval.shape for var, aval in zip(outer, inner, strict=True))

    # Versions of JAX describe the layout in these two ways, and the shapes tell it too.
    require(set(layout) in ({"num_consts", "num_carry"}, {"ft_in", "ft_out"}))
    count = unstacked(equation.invars, jaxpr.in_avals)
    num_carry = unstacked(equation.outvars, jaxpr.out_avals)
    num_consts = count - num_carry
    body = _Block(jaxpr, num_consts, account)

    def scan(*operands: Any) -> list[Any]:
        turn, state = body.given(*operands[:num_consts]), list(operands[num_consts:count])
        stacks = [np.empty(var.aval.shape, var.aval.dtype) for var in equation.outvars[num_carry:]]
        for at in range(length)[:: -1 if reverse else 1]:
            found = turn(*state, *(stack[at] for stack in operands[count:]))
            state = found[:num_carry]
            for stack, value in zip(stacks, found[num_carry:], strict=True):
                stack[at] = value
        return state + stacks

    return scan


_LOOPS: dict[str, Function] = {"while": _while, "scan": _scan}


def _value(array: Any, aval: Any) -> Any:
    """NumPy's single numbers are much quicker than its arrays without axes."""
    require(aval.dtype in _TYPES)
    return np.asarray(array, aval.dtype, "F" if is_tall(aval.shape) else None)[()]
