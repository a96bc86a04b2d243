"""The traced forward graph as it is written, and the questions that writing it raises.

With an example, each node also runs on stand-ins, which answers the questions. Without one, the answers
are those that a recipe kept.
"""

from __future__ import annotations

import contextvars
import enum
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from fxmem._torch import rewrite as private
from fxmem.capture.stack_trace import ORIGIN, Origin, is_users
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES, Layout, build, layout_of
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.tracer import huggingface, proxy, records
from fxmem.rewrite.tracer.proxy import Scalar, Shape, Tensor, Untraceable, Value, is_proxy, value_of
from fxmem.rewrite.tracer.runtime_asserts import expect, fields, sizes, unpack

STEP = "step"  # key of `node.meta`: the index of the operation or call that an fx node is part of
PROLOGUE = -1  # the step of what depends on the arguments' sizes alone
_TENSOR = ("tensor",)
_NO_DEFAULT: Any = object()
_PRINTABLE = CONSTANT_TYPES - {range, bytes, complex}


class Fragility(enum.IntEnum):
    """What could make a runtime assert fail after the graph has begun to run."""

    NONE = 0
    STRUCTURE = 1  # another rank, or a child that returns something else
    SIZES = 2
    PLACEMENT = 3  # another dtype or device


class GraphBuilder(TorchFunctionMode):
    """Turns what is done to proxies into nodes.

    Every tensor operation starts a step. Arithmetic on sizes and checks join the step that made what they
    look at, so that a region never holds a tensor for the sake of its shape.
    """

    def __init__(
        self, answers: Mapping[int, Any] | None, assumes_tensors: bool = False, coarse: bool = False
    ) -> None:
        self.assumes_tensors = assumes_tensors  # and has nothing to check results against
        self.coarse = coarse  # the graph will hold no regions, so its nodes may pass objects
        self.tracer_code: Any = None  # of the function that calls the traced forward
        self.on_step: Callable[[], None] = lambda: None
        self.busy = False  # a node is running on the example
        self.watch: Any = None  # the profiler that follows the traced code
        self._surroundings, self._context = _surroundings(), _context()
        self.start(answers)

    def start(self, answers: Mapping[int, Any] | None, nones: Collection[int] = ()) -> None:
        """Begin a graph in which the leaf functions at the positions `nones` return None."""
        self.graph = fx.Graph()
        self.has_example = answers is None
        self.answers: dict[int, Any] = dict(answers or {})
        self.texts: list[str] = []
        self.examples: list[list[Any]] = []  # the tensors that each step reads
        self.scope = ""  # the inlined module that is running
        self.fragility = Fragility.NONE
        self.leaves: list[fx.Node] = []  # the calls of leaf functions that give a tensor or None
        self.sizes_vary = False  # with the values of tensors, so that equal inputs' sizes prove nothing
        self._questions, self._nones = 0, nones
        self._received: list[tuple[Any, dict[str, Any]]] = []  # the records that calls gave, as they were

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.busy or func is torch.device or func is torch._assert:
            return func(*args, **(kwargs or {}))
        return proxy.call(self, func, args, kwargs or {})

    def ask(
        self, question: Callable[[], Any], default: Any = _NO_DEFAULT, example_needed: bool = True
    ) -> Any:
        number = self._questions
        self._questions += 1
        if self.has_example or (self.assumes_tensors and not example_needed and number not in self.answers):
            with self.running():
                answer = question()
            if answer != default:
                self.answers[number] = answer
            return answer
        answer = self.answers.get(number, default)
        if answer is _NO_DEFAULT:
            raise Untraceable("it asks about a tensor's shape or dtype, and there is no example")
        return answer

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let torch calls through, and pause the watch, which makes Python several times slower."""
        was, self.busy = self.busy, True
        pauses = self.watch is not None and sys.getprofile() is self.watch
        try:
            if pauses:
                sys.setprofile(None)
            yield
        finally:
            if pauses:
                sys.setprofile(self.watch)
            self.busy = was

    def source(self, op: str, target: str, example: Any) -> Tensor:
        """Return the proxy of an argument, a parameter or a buffer."""
        node = self.graph.create_node(op, target)
        node.meta[STEP] = PROLOGUE
        return Tensor.of(Value(self, node, example))

    def attribute(self, path: str, example: Any) -> Scalar:
        """Return an object that a module holds, to be handed to a leaf function."""
        node = self.graph.create_node("get_attr", path)
        node.meta[STEP] = PROLOGUE
        return Scalar(Value(self, node, example), object)

    def operation(
        self, target: Any, args: Any, kwargs: dict[str, Any], module: Callable[..., Any] | None = None
    ) -> Any:
        """Add a step: a function, a method, or the module at path `target`, whose result `module` gives."""
        value, name = self._step(target, args, kwargs, module)
        layout = self.ask(
            lambda: layout_of(value.example, []), _NONE if target is operator.setitem else _TENSOR
        )
        if layout == _TENSOR:
            return Tensor.of(value)
        if layout == _NONE and module is None:
            return None
        if layout[0] not in ("tuple", "list", "returns") and module is None:
            raise Untraceable(f"`{name}` gives something other than tensors")
        if layout == _OTHER and self.coarse:
            return self._receive(value)
        return self._unpack(
            value, layout, Fragility.STRUCTURE if module or layout[0] == "returns" else Fragility.SIZES
        )

    def leaf(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Add a call of a function that is not traced. A mask is a tensor for one batch and None for the
        next, so either gives a proxy, and the tracer checks that the graph does not depend on which."""
        self.check_context()
        value, name = self._step(target, args, kwargs)
        layout = self.ask(lambda: _TENSOR if value.example is None else layout_of(value.example, []), _TENSOR)
        if layout[0] in ("tuple", "list") and set(layout[1:]) == {_TENSOR}:
            return self._unpack(value, layout, Fragility.STRUCTURE)
        if layout != _TENSOR:
            raise Untraceable(f"`{name}` does not trace, and gives something other than tensors")
        self.leaves.append(value.node)
        return None if len(self.leaves) - 1 in self._nones else Tensor.of(value)

    def effect(self, target: Any, *args: Any) -> None:
        """Add a step that does not run on the example."""
        had, self.has_example = self.has_example, False
        self._step(target, args, {})
        self.has_example = had

    def _step(
        self, target: Any, args: Any, kwargs: dict[str, Any], module: Callable[..., Any] | None = None
    ) -> tuple[Value, str]:
        self.check_surroundings()
        if target is operator.pow and type(args[0]) in (int, float) and args[0] < 0:
            target = torch.pow  # fx would print the base without its brackets
        if callable(target) and not private.prints_faithfully(target):
            raise Untraceable(f"it calls {target!r}, which has no name to be called by")
        value = self._node(target, args, kwargs, len(self.texts), module)
        value.node.meta[ORIGIN] = Origin("" if module else self.scope, *self._source_line())
        name = target if isinstance(target, str) else args[1] if target is getattr else target.__name__
        self.texts.append(name if module or not self.scope else f"{self.scope}: {name}")
        self.examples.append(self._tensors((args, tuple(kwargs.values()))))
        self.on_step()
        return value, name

    def _receive(self, value: Value) -> Any:
        """Return a record of proxies for the one that a child gave."""
        name = self.ask(lambda: records.name_of(type(value.example)))
        with self.running():
            cls = records.class_named(name)
        if cls is None or not self.ask(lambda: records.has_only_its_fields(value.example), True):
            raise Untraceable(f"a child returns a {name}")
        contents = self._node(fields, (Scalar(value, object), name), {})
        layout = self.ask(lambda: layout_of(contents.example, []))
        parts = dict(zip(layout[1], layout[2:], strict=True))
        caches = [key for key, part in parts.items() if part == _OTHER and huggingface.is_cache(cls, key)]
        rest = (*layout[:2], *(_NONE if key in caches else part for key, part in parts.items()))
        given = self._unpack(contents, layout, Fragility.STRUCTURE, rest)
        given |= {key: self.scalar(operator.getitem, (Scalar(contents, dict), key), object) for key in caches}
        with self.running():
            record = cls(**given)
        self._received.append((record, given))
        return record

    def _send(self, item: Any) -> Any:
        """Return the proxy of a node that builds a record; any other item as it is."""
        if is_proxy(item) or not records.is_record(type(item)):
            return item
        with self.running():
            if not records.has_only_its_fields(item):
                raise Untraceable(f"it adds to a {type(item).__name__}")
            given = records.fields_of(item)
        given = {name: self._send_all(entry) for name, entry in given.items()}
        return Scalar(self._step(type(item), (), given)[0], object)

    def _send_all(self, item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(self._send_all, item))
        if type(item) is dict:
            return {key: self._send_all(entry) for key, entry in item.items()}
        return self._send(item)

    def _source_line(self) -> tuple[str, int]:
        """Return the innermost line of the model's own code that is being traced."""
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code is not self.tracer_code:
            if is_users(frame.f_code.co_filename):
                return frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return "", 0

    def expect_tensor(self, tensor: Tensor) -> Tensor:
        """Check a result that only the example has shown to be one tensor."""
        return self._unpack(value_of(tensor), _TENSOR, Fragility.STRUCTURE)

    def scalar(self, target: Any, args: tuple[Any, ...], kind: type) -> Scalar:
        if target is operator.pow and type(args[0]) is not Scalar and args[0] < 0:
            raise Untraceable("it raises a negative number to the power of a size")
        return Scalar(self._node(target, args, {}), kind)

    def decide(self, scalar: Scalar) -> Any:
        """Return a scalar's value on the example, and have the graph assert that it is the same."""
        value = value_of(scalar)
        if self.sizes_vary and value.node.meta[STEP] != PROLOGUE and isinstance(scalar, (int, float)):
            raise Untraceable("it branches on sizes that may depend on values")
        answer = self.ask(lambda: value.example)
        if type(answer) not in (bool, int, float, str, type(None)):
            raise Untraceable(f"it branches on {answer!r}")
        node = self.graph.call_function(expect, (value.node, answer))
        self._checks(
            node, value, Fragility.SIZES if isinstance(scalar, (int, float)) else Fragility.PLACEMENT
        )
        return answer

    def shape(self, tensor: Tensor) -> Shape:
        value = value_of(tensor)
        if value.shape is None:
            rank = self.ask(lambda: value.example.dim())
            whole = self.scalar(sizes, (tensor, rank), torch.Size)
            squeezed = any(text.rpartition(" ")[2] == "squeeze" for text in self.texts)
            self._checks(value_of(whole).node, value, Fragility.SIZES if squeezed else Fragility.STRUCTURE)
            value.shape = Shape(self.scalar(operator.getitem, (whole, dim), int) for dim in range(rank))
        return value.shape

    def finish(self, result: Any) -> Any:
        """End the graph, and return its result on the example."""
        self.check_surroundings()
        self.check_context()
        for record, given in self._received:  # the example's record has changed too, so its layout misleads
            with self.running():
                now = records.fields_of(record)
            if now.keys() != given.keys() or any(now[name] is not given[name] for name in now):
                raise Untraceable(f"it changes the {type(record).__name__} that a child returns")
        result = self._send_all(result) if self.coarse else result
        self.graph.output(self._convert(result, "node")).meta[STEP] = len(self.texts)
        for node in reversed(self.graph.nodes):
            is_check = node.target in (expect, sizes, unpack)
            if not (node.users or is_check or node.op in ("placeholder", "output") or node.meta.get("runs")):
                self.graph.erase_node(node)
        return self._convert(result, "example")

    def check_surroundings(self) -> None:
        with self.running():
            if _surroundings() != self._surroundings:
                raise Untraceable("it changes grad mode, autocast or another context")

    def check_context(self) -> None:
        """Tensor operations do not read context variables, but Python code that stays a call may."""
        if _context() != self._context:
            raise Untraceable("it sets a context variable")

    def _checks(self, node: fx.Node, subject: Value, fragility: Fragility) -> None:
        node.meta[STEP] = subject.node.meta[STEP]
        if node.meta[STEP] != PROLOGUE:
            self.fragility = max(self.fragility, fragility)

    def _unpack(self, value: Value, layout: Layout, fragility: Fragility, built: Layout | None = None) -> Any:
        """Assert a value's layout, and return proxies that are laid out as `built`, by default the same."""
        if self.coarse:
            fragility = max(fragility, _fragility_of(layout))
        flat = self.scalar(unpack, (Scalar(value, tuple), layout), list)
        self._checks(value_of(flat).node, value, fragility)
        positions = iter(range(1 << 30))
        try:
            return build(
                built or layout, lambda: Tensor.of(self._node(operator.getitem, (flat, next(positions)), {}))
            )
        except ValueError as error:
            raise Untraceable(f"a child returns {error}") from None

    def _node(
        self, target: Any, args: Any, kwargs: dict[str, Any], step: int | None = None, module: Any = None
    ) -> Value:
        op = "call_module" if module else "call_method" if isinstance(target, str) else "call_function"
        inputs = self._convert(tuple(args), "node"), self._convert(kwargs, "node")
        with self.running():
            node = self.graph.create_node(op, target, *inputs)
        node.meta["runs"] = step is not None
        node.meta[STEP] = max(n.meta[STEP] for n in node.all_input_nodes) if step is None else step
        example = None
        if self.has_example:
            args, kwargs = self._convert(tuple(args), "example"), self._convert(kwargs, "example")
            with self.running():
                if op == "call_method":
                    example = getattr(args[0], target)(*args[1:], **kwargs)
                else:
                    example = (module or target)(*args, **kwargs)
        return Value(self, node, example)

    def _convert(self, item: Any, part: str) -> Any:
        kind = type(item)
        if is_proxy(item):
            if value_of(item).builder is not self:
                raise Untraceable("it uses a value that an earlier call left behind")
            return getattr(value_of(item), part)
        if kind in _PRINTABLE:
            return item
        if kind is tuple or kind is Shape or kind is list:
            return (list if kind is list else tuple)(self._convert(entry, part) for entry in item)
        if kind is dict and all(type(key) is str for key in item):
            return {key: self._convert(entry, part) for key, entry in item.items()}
        if kind is slice:
            return slice(*self._convert((item.start, item.stop, item.step), part))
        raise Untraceable(f"it passes on or returns a {kind.__name__}")

    def _tensors(self, item: Any) -> list[Any]:
        if type(item) is Tensor:
            return [value_of(item).example]
        entries = item.values() if type(item) is dict else item if type(item) in (tuple, list) else ()
        return [tensor for entry in entries for tensor in self._tensors(entry)]


_NONE = ("none", None)
_OTHER = ("other",)


def _fragility_of(layout: Layout, depth: int = 0) -> Fragility:
    """A coarse graph saves no memory, so it is not worth a runtime assert that may fail too late."""
    tag, *parts = layout
    if tag in ("bool", "int", "float", "str"):
        raise Untraceable(f"a child returns a {tag}, which may differ from call to call")
    if tag not in ("tuple", "list", "dict"):
        return Fragility.STRUCTURE
    may_be_per_item = tag == "list" or depth > 0
    inner = [_fragility_of(part, depth + 1) for part in parts[tag == "dict" :]]
    return max([Fragility.SIZES if may_be_per_item else Fragility.STRUCTURE, *inner])


def _surroundings() -> tuple[Any, ...]:
    torch.autocast_increment_nesting()  # the count shows even an autocast that changes nothing this time
    nesting = torch.autocast_decrement_nesting()
    settings = Settings.now()
    return (
        nesting,
        settings[:-1],
        [id(mode) for mode in settings.modes if not isinstance(mode, GraphBuilder)],
        private.saved_tensor_hooks(),
    )


def _context() -> dict[Any, int]:
    items = contextvars.copy_context().items()
    return {variable: id(value) for variable, value in items if not huggingface.is_idle(variable, value)}
