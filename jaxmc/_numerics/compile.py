"""The library's `jit`. It compiles a program quickly at first, and with optimisation once its work
pays for that. A solver's first calls are not compiled at all. It keeps a bounded number of
programs. docs/architecture.md gives the reasons.

Work is counted in entries read, and never timed, so that a script gives the same bits each time.
"""

import collections
import contextlib
import contextvars
import functools
import inspect
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmc._numerics import devices
from jaxmc._numerics.interpreter import Exhausted, Interpreter

QUICK_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    # These only tune loops and share out large operations. XLA ignores a name that it lacks.
    "xla_disable_hlo_passes": (
        "while-loop-invariant-code-motion,while-loop-constant-sinking,"
        "while-loop-trip-count-annotator,post_scatter_expansion_simplification,"
        "cpu-parallel-task-assigner"
    ),
}
if jax.__version_info__ < (0, 11):
    QUICK_OPTIONS["xla_cpu_use_fusion_emitters"] = False

MODE = os.environ.get("JAXMC_COMPILE") or "auto"
if MODE not in ("auto", "quick", "optimized"):
    raise ValueError(f"JAXMC_COMPILE must be auto, quick or optimized, but is {MODE!r}")

# The work in which quick code loses the time that optimising it would take.
_BUDGET = 2**26
# The operations in which the interpreter loses the time that compiling quickly would take. One
# call may take half of them.
_INTERPRETER_BUDGET = 2**18
# A second job of this much work is optimised at once.
_HEAVY = _BUDGET // 8
# A solver that is called this often is taken to be in a long loop, however small its work.
_MANY_FITS = 64
# Each operation costs about this much to start.
_LEAST_ENTRIES = 2**12
# How often a call is taken to read its arrays, without a loop and with one.
_READS, _LOOP_READS = 2, 32
# The steps that a solver is taken to need, until it has run.
_FIRST_STEPS = 128
# An optimised program holds a memory mapping for every few operations, and Linux allows 65,530.
# One that is only traced counts as a solver, since `jax.vmap` or `jax.grad` may compile it.
_MAX_OPERATIONS, _LEAST_OPERATIONS, _TRACED_OPERATIONS = 2**16, 2**6, 2**10

with jax.ensure_compile_time_eval():
    _UNTRACED = core.get_opaque_trace_state()


class Job:
    """Calls that are known ahead, on any threads. All that reach one program get the same code.

    Args:
        calls: how many there will be.
        reads: how often each reads its arrays, if that is known.
    """

    def __init__(self, calls: int, reads: float | None = None) -> None:
        self.calls, self.reads = calls, reads
        self.choices: dict[_Program, bool] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """This thread's calls belong to the job meanwhile."""
        token = _job.set(self)
        try:
            yield
        finally:
            _job.reset(token)


class _Program:
    """A function of arrays of fixed shapes, with an account of the work of its quick form."""

    def __init__(self, function: Callable[..., Any], entries: int, traced: bool) -> None:
        self.optimized = jax.jit(function)
        self.quick = jax.jit(function, compiler_options=QUICK_OPTIONS)
        self.entries = max(entries, _LEAST_ENTRIES)
        self.operations = _TRACED_OPERATIONS if traced else _LEAST_OPERATIONS
        self.reads, self.spent, self.fits = float(_READS), 0.0, 0
        self.interpreter: Interpreter | None = None
        self.interpreted = 0.0
        # JAX refuses options on a jit that is inside another.
        self.measured = self.promoted = self.traced = traced

    def measure(self, leaves: list[Any], loop_reads: int) -> None:
        """Small arguments can make large arrays, as a kernel's rows do."""
        equations = list(_equations(self.optimized.trace(*leaves).jaxpr.jaxpr))
        largest = max((_size(out.aval) for each in equations for out in each.outvars), default=0)
        loops = any(each.primitive.name in ("while", "scan") for each in equations)
        with _lock:
            if not self.measured:
                self.entries = max(self.entries, largest)
                self.operations = max(self.operations, len(equations))
                self.reads, self.measured = loop_reads if loops else _READS, True

    def goes_quickly(self, job: Job) -> bool:
        """Whether the job's calls run the quick form."""
        if self.traced or MODE == "optimized" or devices.accelerated():
            return False
        with _lock:
            if self not in job.choices:
                planned = job.calls * self.work(job)
                self.promoted |= self.spent + planned > _BUDGET
                self.promoted |= min(self.spent, planned) > _HEAVY
                self.promoted |= self.fits >= _MANY_FITS or _at_once.get(False)
                job.choices[self] = MODE == "quick" or not self.promoted
            return job.choices[self]

    def interpret(self, leaves: list[Any]) -> Any:
        """The result, unless the program is better compiled by now: then None."""
        if self.interpreted >= _INTERPRETER_BUDGET:
            return None
        traced = self.optimized.trace(*leaves)
        try:
            # Arguments of the same shapes have another trace in another precision.
            if (interpreter := self.interpreter) is None or interpreter.program is not traced.jaxpr:
                interpreter = self.interpreter = Interpreter(traced.jaxpr)
            results, operations = interpreter.run(leaves, _INTERPRETER_BUDGET / 2)
        except (NotImplementedError, Exhausted):
            self.interpreted = math.inf
            return None
        self.interpreted += operations
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), jax.device_put(results))

    def work(self, job: Job) -> float:
        """That of one call."""
        return self.entries * (self.reads if job.reads is None else job.reads)

    def charge(self, work: float) -> None:
        with _lock:
            self.spent += work


_job: contextvars.ContextVar[Job] = contextvars.ContextVar("job")
_at_once: contextvars.ContextVar[bool] = contextvars.ContextVar("at_once")
_rehearsed: contextvars.ContextVar[list[tuple[_Program, list[Any]]]] = contextvars.ContextVar(
    "rehearsed"
)
_programs: collections.OrderedDict[tuple[Hashable, ...], _Program] = collections.OrderedDict()
# The operations of each program that was dropped since JAX's caches were last emptied.
_dropped: list[int] = []
_lock = threading.Lock()


def is_tracing() -> bool:
    """Whether the caller is inside a transformation, where even concrete arguments give tracers."""
    return core.get_opaque_trace_state() != _UNTRACED


def starts_quickly() -> bool:
    """Whether a small job would get quick code here, so that compiling is most of its time."""
    return MODE == "auto" and not (devices.accelerated() or _at_once.get(False))


@contextlib.contextmanager
def optimizing(at_once: bool) -> Iterator[None]:
    """Says whether all programs of a task are optimised from their first call, so that repeating
    the task never pauses to compile. The outermost block decides."""
    token = _at_once.set(_at_once.get(at_once))
    try:
        yield
    finally:
        _at_once.reset(token)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """This thread's calls are only traced meanwhile: they return zeros, and count as no work.

    Their quick forms are then compiled from the last, since the real calls begin with the first.
    """
    calls: list[tuple[_Program, list[Any]]] = []
    token = _rehearsed.set(calls)
    try:
        yield
    finally:
        _rehearsed.reset(token)
    for program, leaves in reversed(calls):
        if not program.promoted:
            program.quick.trace(*leaves).lower().compile()


def zeros_like(shapes: Any) -> Any:
    """A pytree of NumPy's zeros, which takes no compilation."""

    def zeros(leaf: Any) -> Any:
        array = np.zeros(leaf.shape, leaf.dtype)
        return array.item() if leaf.weak_type and not leaf.shape else array

    return jax.tree.map(zeros, shapes)


class Jitted:
    """A function that is compiled for each structure and shape of its arguments."""

    _loop_reads = _LOOP_READS

    def __init__(self, function: Callable[..., Any], static: Sequence[str] = ()) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        names = list(inspect.signature(function).parameters) if static else []
        self._static = {*static, *map(names.index, static)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, leaves = self._program(args, kwargs)
        if not program.traced and (calls := _rehearsed.get(None)) is not None:
            calls.append((program, leaves))
            return zeros_like(program.quick.eval_shape(*leaves))
        job = _job.get(None) or Job(1)
        if not program.goes_quickly(job):
            return program.optimized(*leaves)
        return self._run_quickly(program, leaves, job)

    def plain(self) -> Any:
        """The same under `jax.jit`, for lowering and export."""
        names = [name for name in self._static if isinstance(name, str)]
        return jax.jit(self.function, static_argnames=names)

    def clear_cache(self) -> None:
        """Forgets this function's programs."""
        with _lock:
            for key in [key for key in _programs if key[0] is self]:
                del _programs[key]

    def count_programs(self) -> int:
        """How many of this function's programs are kept."""
        with _lock:
            return sum(key[0] is self for key in _programs)

    def _run_quickly(self, program: _Program, leaves: list[Any], job: Job) -> Any:
        program.charge(program.work(job))
        return program.quick(*leaves)

    def _program(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Program, list[Any]]:
        given = [*enumerate(args), *sorted(kwargs.items())]
        static = tuple((at, type(value), value) for at, value in given if at in self._static)
        places = tuple(at for at, _ in given if at not in self._static)
        leaves, tree = jax.tree.flatten([value for at, value in given if at not in self._static])
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        traced = is_tracing()
        key, count = (self, static, places, tree, shapes, traced), len(args)

        # JAX's caches hold a function weakly, so all that they keep goes with this one.
        def flat(*leaves: Any) -> Any:
            arrays = jax.tree.unflatten(tree, leaves)
            values: dict[Any, Any] = dict(zip(places, arrays, strict=True))
            values |= {at: value for at, _, value in static}
            return self.function(*[values.pop(at) for at in range(count)], **values)

        with _lock:
            if is_new := (program := _programs.get(key)) is None:
                flat.__name__ = flat.__qualname__ = self.function.__name__
                program = _programs[key] = _Program(flat, sum(map(_size, leaves)), traced)
            _programs.move_to_end(key)
        if not program.measured:
            program.measure(leaves, self._loop_reads)
        if is_new:
            _make_room()
        return program, leaves


class Iterative(Jitted):
    """A `Jitted` whose last argument caps its steps, and whose result tells how many it took.

    A quick call gets only the steps that the budget allows. If it needs more, the optimised form
    starts again from the same arguments. The first quick calls are interpreted.
    """

    _loop_reads = _FIRST_STEPS

    def __init__(self, function: Callable[..., Any], steps: Callable[[Any], Any]) -> None:
        super().__init__(function)
        self._steps = steps

    def _run_quickly(self, program: _Program, leaves: list[Any], job: Job) -> Any:
        *others, cap = leaves
        cap = np.asarray(cap)
        allowed = int(cap if MODE == "quick" else min(int(cap), _BUDGET // program.entries))
        capped = [*others, np.array(allowed, cap.dtype)]
        # The interpreter has one thread, and puts its results on the default device.
        alone = MODE == "auto" and job.calls == 1 and jax.device_count() == 1
        if not alone or (result := program.interpret(capped)) is None:
            result = program.quick(*capped)
        steps = int(np.max(np.asarray(self._steps(result))))
        program.reads, program.fits = steps + 1, program.fits + 1
        program.charge(program.entries * (steps + 1))
        if steps < allowed or allowed == cap:
            return result
        program.promoted, job.choices[program] = True, False
        return program.optimized(*leaves)


def jit(function: Callable[..., Any]) -> Jitted:
    """Use it in place of `jax.jit`, on a function that lasts as long as its module."""
    return Jitted(function)


def jit_with_static(*names: str) -> Callable[[Callable[..., Any]], Jitted]:
    """`jit` for a function whose arguments of these names are hashable, and fixed in a program."""
    return functools.partial(Jitted, static=names)


def jit_with_steps(steps: Callable[[Any], Any]) -> Callable[[Callable[..., Any]], Jitted]:
    """`jit` for an `Iterative` function. `steps` reads their number from its result."""
    return functools.partial(Iterative, steps=steps)


def _make_room() -> None:
    """Drops the programs that have been idle longest.

    JAX keeps the traces of its own functions in them, megabytes for each solver, and can only
    empty all of its caches. That is done each time the store has been replaced twice over.
    """
    with _lock:
        excess = sum(program.operations for program in _programs.values()) - _MAX_OPERATIONS
        while excess > 0 and len(_programs) > 1:
            _dropped.append(_programs.popitem(last=False)[1].operations)
            excess -= _dropped[-1]
        if sum(_dropped) < 2 * _MAX_OPERATIONS or is_tracing():
            return
        _dropped.clear()
    jax.clear_caches()


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _size(array: Any) -> int:
    return math.prod(getattr(array, "shape", ()))
