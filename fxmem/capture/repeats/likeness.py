"""All that a block's call can depend on, in a form that is equal only for calls that do the same."""

from __future__ import annotations

import enum
import functools
import logging
import operator
import pickle
import random
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem._torch.cuda import no_function_modes
from fxmem._torch.dispatch import gradient_hooks, own_tensors
from fxmem._torch.distributed import is_dtensor, is_setting, local_part, spread_of
from fxmem._torch.switches import read_switches
from fxmem._utils.bytecode import MISSING, Variable
from fxmem.capture.repeats import kv_cache
from fxmem.capture.sandbox.reachable import ATOMS, CONTAINERS, RECORDS, Reachable
from fxmem.capture.stack_trace import is_users
from fxmem.capture.tensors.standin import Handle, StandIn
from fxmem.graph import Storage

_MOST_OBJECTS, _DEEPEST = 2000, 12  # a block that reaches more takes longer to compare than to run
_CODE = (types.FunctionType, type, types.ModuleType, property, staticmethod, classmethod)
_INERT = (enum.Enum, logging.Logger, torch.layout, torch.memory_format, range, types.EllipsisType)
_HOLDERS = (tuple, frozenset, functools.partial, types.MethodType, types.BuiltinFunctionType)
_HOOKS = operator.itemgetter(*private.CALL_HOOKS)
_STANDARD = private.MODULE_KEYS - {"training"}
_FSDP_STATE = "__composable_api"  # only its hooks read it
_PLAIN_CLASS = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class Incomparable(Exception):
    """A call depends on something whose state cannot be told."""


class Unlike(BaseException):
    """Blocks were taken to be alike, and may not be. It is no `Exception`, so the step lets it pass."""


class UnlikeAtFirst(Unlike):
    """A second capture may not meet the cause, such as a library's import or the filling of its cache."""


class Unread:
    """Takes the place of a block's label, such as `layer_idx`, to show that its code makes no use of it."""

    __slots__ = ("_kind",)
    __class__ = property(operator.attrgetter("_kind"))  # type: ignore[assignment]

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        raise Unlike("a block uses its number or its name")


for _name, _member in {**vars(int), **vars(str)}.items():
    if _name not in ("__new__", "__getattribute__", "__doc__", "__sizeof__"):
        setattr(Unread, _name, Unread._use if callable(_member) else property(Unread._use))


def handle_of(tensor: Any) -> Handle:
    if type(local := local_part(tensor)) is not StandIn:
        raise Incomparable
    return local._fxmem


def generators() -> Any:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and pickle.dumps(numpy.random.get_state())


def modes_and_switches() -> Any:
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()
    return autocast, modes, private.function_modes(), read_switches()


def has_only_a_dict(kind: type) -> bool:
    """Only an instance of Python's own classes has all its state in its dict."""
    is_plain = all(c.__flags__ & _PLAIN_CLASS and not vars(c).get("__slots__") for c in kind.__mro__[:-1])
    return (is_plain and kind.__new__ is object.__new__) or kind is types.SimpleNamespace


def hides_state(kind: type) -> bool:
    """Say whether an object of this class can change while the containers that `Reachable` lists do not."""
    if issubclass(kind, (*_CODE, *_INERT, *_HOLDERS, *CONTAINERS, torch.Tensor, nn.Module)):
        return False
    if kind.__module__.partition(".")[0] in ("fxmem", *sys.stdlib_module_names) and kind not in RECORDS:
        return not getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return not has_only_a_dict(kind)


def trains_plainly(tensor: Any) -> bool:
    """Say whether this is a parameter whose gradient is accumulated, and no more."""
    is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
    return is_trained and set(gradient_hooks(tensor)) <= {"_name_gradient"}


class Labels:
    """The labels of one block, as they are now."""

    def __init__(self, places: list[tuple[dict[str, Any], str]]) -> None:
        self._labels = [(owner, name, owner[name]) for owner, name in places]
        self.unread = {int: Unread(int), str: Unread(str)}

    def hide(self) -> None:
        for owner, name, label in self._labels:
            if owner.get(name) is label:
                owner[name] = self.unread[type(label)]

    def show(self) -> None:
        for owner, name, label in self._labels:
            if owner.get(name) is self.unread[type(label)]:
                owner[name] = label

    def have_changed(self) -> bool:
        return any(owner.get(name) is not label for owner, name, label in self._labels)


def labels_of(blocks: Sequence[nn.Module]) -> dict[int, set[str]]:
    """Return the names of the integers and strings that are different in each of these blocks.

    They are by the id of their dict: a module's attributes, or one of those.
    """
    found: dict[Any, list[dict[str, Any]]] = defaultdict(list)
    for block in blocks:
        for path, module in block.named_modules():
            inner = [
                pair for pair in vars(module).items() if type(pair[1]) is dict and pair[0] not in _STANDARD
            ]
            for place, owner in (("", vars(module)), *inner):
                for name, value in owner.items():
                    if type(value) in (int, str):
                        found[path, place, name].append(owner)
    labels = defaultdict(set)
    for (*_, name), owners in found.items():
        if len({owner[name] for owner in owners}) == len(owners) > 2:
            for owner in owners:
                labels[id(owner)].add(name)
    return dict(labels)


class Surroundings:
    """What the descriptions of one model's blocks share."""

    def __init__(self, model: nn.Module, *, is_parallel: bool) -> None:
        self.is_parallel = is_parallel  # torch's hooks inside blocks are then compared like attributes
        self.hooked: set[nn.Module] = set()  # the blocks that are followed inside their own hooks
        self.compiled: dict[nn.Module, str] = {}  # and with which settings
        self.paths = {module: path for path, module in model.named_modules()}
        self.labels: dict[int, set[str]] = {}
        self._variables: dict[tuple[Any, ...], tuple[list[Any], list[tuple[Any, int]]]] = {}
        self._functions: dict[tuple[Any, ...], Any] = {}

    def canonical(self, item: Any) -> Any:
        """Return one for all functions that differ in nothing, as a lambda that is made for each module."""
        if type(item) is not types.FunctionType or item.__defaults__ or item.__kwdefaults__ or vars(item):
            return item
        held = [Variable(cell, "").get() for cell in item.__closure__ or ()]
        if any(type(each) is not type for each in held):
            return item
        return self._functions.setdefault((item.__code__, id(item.__globals__), *held), item)

    def variables(self, code: tuple[Any, ...]) -> list[Any]:
        """Return the globals, closures and class attributes that the user's own code among `code` names."""
        known = self._variables.get(code)
        if known is None or any(len(attributes) != count for attributes, count in known[1]):
            reached = Reachable([code])  # as a root, a function would make its package the user's
            owners = [
                item
                for item in reached.objects
                if issubclass(type(item), (type, types.FunctionType))
                and reached.is_own_module(item.__module__)
            ]
            found = [
                Variable(owner if isinstance(owner, type) else vars(owner), name)
                for owner in owners
                for name, item in vars(owner).items()
                if not name.startswith(("__", "_abc_")) and not hasattr(type(item), "__get__")
            ]
            counts = [(vars(owner), len(vars(owner))) for owner in owners]  # a step may add attributes
            known = self._variables[code] = [*reached.variables, *found], counts
        return known[0]


class Likeness:
    """Describes a block and its arguments. The block's own tensors count by their layout alone.

    An object of fxmem's takes part through a method `likeness`. That returns its settings, and the dicts in
    which it notes what its calls have taught it; or None.
    """

    def __init__(
        self,
        around: Surroundings,
        block: nn.Module | None,
        args: Any = (),
        kwargs: Any = None,
        code: tuple[Any, ...] = (),
    ) -> None:
        """With `code`, leave out the block's tensors. Without a block, describe that code's variables."""
        self.key: list[Any] = []
        self.tensors: list[Any] = []  # the arguments first
        self.notes: list[dict[Any, Any]] = []
        self.labels: list[tuple[dict[str, Any], str]] = []  # left out of the key
        self.attributes: list[dict[str, Any]] = []  # of its modules
        self._around, self._prefix = around, "." if block is None else f"{around.paths[block]}."
        self._seen: dict[Any, int] = {}
        self._code: dict[Any, None] = dict.fromkeys(code)
        self._skips_tensors = bool(code)
        self._is_within = True  # else what is met belongs to all blocks
        self.cache: Any = None
        self.layer_class: type | None = None
        self.index: set[int] = set()  # of that layer
        with no_function_modes():
            self._add_argument((args, kwargs))
            self.arguments = len(self.tensors)
            if block is not None:
                self._add_module(block)
            self._is_within, code = False, tuple(self._code)
            for variable in around.variables(code):
                if getattr(variable, "name", None) in ("id", "hash"):  # no two blocks give the same
                    raise Incomparable
                self._add(variable.get(), 0)
        # As they are when called: the variables, and these with the block's attributes.
        self.shared = lambda: Likeness(around, None, code=code).key
        self.state = lambda: Likeness(around, block, code=code).key

    def cache_layer(self) -> dict[str, Any]:
        """Return the attributes of the block's layer of the KV cache, which the key leaves out."""
        if self.cache is None:
            return {}
        self.index = {owner[name] for owner, name in self.labels if type(owner[name]) is int}
        if (layer := kv_cache.layer_of(self.cache, self.index)) is None:
            raise Incomparable
        self.layer_class = type(layer)
        return vars(layer)

    def learnt(self) -> list[dict[Any, Any]]:
        return [{key: item for key, item in notes.items() if key != "name"} for notes in self.notes]

    def storages(self) -> list[Storage]:
        return [handle_of(tensor).allocation.storage for tensor in self.tensors]

    def _add_argument(self, item: Any) -> None:
        kind = type(item)
        if kind is StandIn:
            self._add_tensor(item, 0)
        elif kind in ATOMS:
            self.key += kind, item
        elif kind in (tuple, list, dict):
            self.key += kind, tuple(item) if kind is dict else len(item)
            for part in item.values() if kind is dict else item:
                self._add_argument(part)
        elif kv_cache.is_cache(item) and self.cache is None:
            self.cache = item
            self.key.append(id(item))
        else:
            raise Incomparable

    def _is_new(self, mark: Any) -> bool:
        """Note which earlier object this is, if any."""
        count = len(self._seen)
        number = self._seen.setdefault(mark, count)
        self.key.append(number)
        return number == count

    def _add_module(self, module: nn.Module) -> None:
        if not self._is_new(module):
            return
        attributes, key, path = vars(module), self.key, self._around.paths.get(module)
        if private.CALL in attributes:
            raise Incomparable
        if any(hooks := _HOOKS(attributes)) and module not in self._around.hooked:
            if not all(self._is_made_for_it(hook) for table in hooks for hook in table.values()):
                raise Incomparable
            self._add(tuple([tuple(table.values()) for table in hooks]), 0)
        self._code[type(module)] = None
        self.attributes.append(attributes)
        key += type(module), f"{path}.".removeprefix(self._prefix)
        if module in self._around.compiled:
            if self.cache is not None:  # Dynamo would trace what follows the cache
                raise Incomparable
            key.append(self._around.compiled[module])
        labels = self._around.labels.get(id(attributes), ())
        for name, item in attributes.items():
            if name in _STANDARD or name.startswith(_FSDP_STATE):
                continue
            if type(item) not in ATOMS:
                key.append(name)
                self._add(item, 0)
            elif name in labels and type(item) in (int, str):
                key += name, type(item)
                self.labels.append((attributes, name))
            else:
                key += name, type(item), item
        for table in own_tensors(module):
            key.append(tuple(table))
            for tensor in table.values():
                self._add(tensor, 0)
        children = private.children(module)
        key.append(tuple(children))
        for child in children.values():
            key.append(None) if child is None else self._add_module(child)

    def _is_made_for_it(self, item: Any) -> bool:
        """Say whether this is a function that a parallel style has made for one module."""
        is_function = self._around.is_parallel and type(item) is types.FunctionType
        return is_function and "<locals>" in item.__qualname__ and not is_users(item.__code__.co_filename)

    def _add_tensor(self, tensor: Any, depth: int) -> None:
        if self._skips_tensors:
            return
        handle, attributes = handle_of(tensor), vars(tensor)
        storage, gradient = handle.allocation.storage, tensor.grad if tensor.is_leaf else None
        if not self._is_within:
            raise Incomparable
        self._is_new(storage)
        if not self._is_new(id(tensor)):
            return
        self.tensors.append(tensor)
        self.key += handle.layout.exact, storage.counted, tensor.requires_grad, tensor.is_leaf
        self.key.append(gradient is None or (handle_of(gradient).layout.exact, spread_of(gradient)))
        self.key += spread_of(tensor), gradient_hooks(tensor)
        for name, item in attributes.items():
            if name not in ("_fxmem", "_local_tensor", "_spec", "_dynamo_static_input_type"):
                self.key.append(name)
                self._add(item, depth + 1)

    def _add(self, item: Any, depth: int) -> None:
        kind, key = type(item), self.key
        if kind in ATOMS or item is MISSING:
            key += kind, item
        elif kind is StandIn or is_dtensor(item):
            self._add_tensor(item, depth)
        elif depth > _DEEPEST or len(self._seen) > _MOST_OBJECTS:
            raise Incomparable
        elif issubclass(kind, nn.Module):
            if item in self._around.paths and not f"{self._around.paths[item]}.".startswith(self._prefix):
                raise Incomparable
            self._add_module(item)
        elif kind in (types.MethodType, types.BuiltinFunctionType):
            owner = item.__self__
            key.append(kind)
            self._add(getattr(item, "__func__", item.__name__), depth + 1)
            self._add(owner, depth + 1)
        elif self._is_made_for_it(item):
            key.append(item.__code__)
            self._add(
                (item.__defaults__, *(cell.cell_contents for cell in item.__closure__ or ())), depth + 1
            )
        elif self._around.is_parallel and is_setting(item):
            key += kind, item
        elif kind is functools.partial:
            self._add((kind, item.func, item.args, item.keywords), depth + 1)
        elif issubclass(kind, _CODE) or issubclass(kind, _INERT):
            key.append(item := self._around.canonical(item))
            if issubclass(kind, _CODE):
                self._code[item] = None
        elif kind.__module__.startswith("fxmem."):
            if (found := getattr(item, "likeness", lambda: None)()) is None:
                raise Incomparable
            key += kind, found[0]
            self.notes += found[1]
        elif kind is tuple or self._is_new(id(item)):
            key.append(kind)
            for part in self._parts(item):
                if type(part) in ATOMS:
                    key += type(part), part
                else:
                    self._add(part, depth + 1)

    def _parts(self, item: Any) -> Iterator[Any]:
        kind = type(item)
        if kind is dict and (names := self._around.labels.get(id(item))):
            labels = {
                name: type(part) for name, part in item.items() if name in names and type(part) in (int, str)
            }
            self.labels += [(item, name) for name in labels]
            item = item | labels
        if kind in (tuple, list, set, frozenset, dict, OrderedDict):
            if len(item) > _MOST_OBJECTS:
                raise Incomparable
            return iter((len(item), *item, *(item.values() if issubclass(kind, dict) else ())))
        if not (has_only_a_dict(kind) and hasattr(item, "__dict__")):
            raise Incomparable
        self._code[kind] = None
        return self._parts(vars(item))
