"""Find every tensor of the process, and say whose it is."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from fxmem._torch import live as private
from fxmem.analysis.live.introspect import (
    class_name,
    entries,
    is_a,
    key_text,
    namespace,
    storages_of,
    tensors_within,
)
from fxmem.analysis.live.referrers import Path, Paths, Root

_SOUGHT = (torch.Tensor, torch.UntypedStorage, nn.Module, Optimizer)
_NO_VARIABLE = "no Python variable"


class Owner(NamedTuple):
    kind: str
    name: str
    holder: str


def claims(roots: Sequence[Root]) -> Iterator[tuple[Any, Owner]]:
    """Yield tensors and bare storages with their owners. Of several on one storage, the best comes first."""
    everything, paths, seen = _sought(gc.get_objects()), Paths(), dict[int, Any]()
    named = _sought(paths.spread(roots))
    in_graphs = _walk_graphs(_only(torch.Tensor, named), paths, seen)
    rest = [tensor for tensor in _only(torch.Tensor, everything) if tensor not in paths]
    if unexplained := _unexplained(rest, _only(torch.Tensor, named + in_graphs + everything), paths):
        paths.search(unexplained)
    in_graphs += _walk_graphs(rest, paths, seen)
    found = named + in_graphs + everything
    tensors = _only(torch.Tensor, found)

    weights = {id(tensor): (tensor, owner) for tensor, owner in reversed(list(_weights(found, paths)))}
    owners = {id(t): weights[id(t)][1] if id(t) in weights else _by_path(t, paths) for t in tensors}
    owners |= {key: owner for key, (_, owner) in weights.items()}
    yield from reversed(weights.values())
    for tensor in tensors:
        if (gradient := private.gradient(tensor)) is not None:
            owner = owners[id(tensor)]
            name = owner.name if owner.kind == "graphs" else f"gradient of {owner.name}"
            yield gradient, Owner("gradients", name, owner.holder)
    for optimizer in _only(Optimizer, found):
        yield from _state(optimizer, owners, _holder(optimizer, paths))
    yield from ((tensor, owners[id(tensor)]) for tensor in tensors if tensor in paths)
    bare = _only(torch.UntypedStorage, found)
    for item in sorted([*(t for t in tensors if t not in paths), *bare], key=lambda item: item not in paths):
        yield item, _by_path(item, paths)


def _sought(items: list[Any]) -> list[Any]:
    return list(compress(items, map(issubclass, map(type, items), repeat(_SOUGHT))))


def _unexplained(rest: list[torch.Tensor], tensors: list[torch.Tensor], paths: Paths) -> list[torch.Tensor]:
    """Return those of `rest` that are worth a search of the whole process, which takes seconds."""
    gradients = [gradient for gradient in map(private.gradient, tensors) if gradient is not None]
    explained = [*gradients, *(tensor for tensor in tensors if tensor in paths)]
    known = {id(storage): storage for tensor in explained for storage, _ in storages_of(tensor)}
    return [t for t in rest if any(id(storage) not in known for storage, _ in storages_of(t))]


def _only(cls: type, items: list[Any]) -> list[Any]:
    return list({id(item): item for item in items if is_a(item, cls)}.values())


def _walk_graphs(tensors: list[torch.Tensor], paths: Paths, seen: dict[int, Any]) -> list[Any]:
    """Reach what autograd holds. A graph goes to a loss before an output, and to a variable before none."""
    found = []
    ends = [(tensor, paths.to(tensor)) for tensor in tensors if not private.read(tensor, "is_leaf")]
    ends += [(grad, paths.to(t)) for t in tensors if (grad := private.gradient(t)) is not None]
    for end, path in sorted(ends, key=lambda pair: (pair[1] is None, not _is_loss(pair[0]))):
        what = "a loss" if _is_loss(end) else "an output"
        root = Path(f"graph kept alive by {what}", str(path or _NO_VARIABLE), through_graph=True)
        stack = [end]
        while stack:
            item = stack.pop()
            if item is None or id(item) in seen:
                continue
            seen[id(item)] = item
            if is_a(item, torch.Tensor):
                stack += [private.read(item, "grad_fn"), private.base(item)]  # type: ignore[list-item]
                continue
            stack += private.next_nodes(item)
            held = [*private.held_by_node(item), *namespace(item).values()]
            while held:
                reached = paths.spread((root, one) for one in held)
                found += _sought(reached)
                stack += _only(torch.Tensor, reached)
                # A checkpoint keeps its inputs in a list, in the form that nodes keep theirs.
                lists = (one for one in reached if type(one) is list)
                held = [inner for one in lists for saved in one for inner in private.held_by_saved(saved)]
    return found


def _is_loss(tensor: torch.Tensor) -> bool:
    shape = private.read(tensor, "shape")
    return shape is not None and all(type(size) is int and size == 1 for size in shape)


def _weights(found: list[Any], paths: Paths) -> Iterator[tuple[torch.Tensor, Owner]]:
    """Name parameters and buffers as the outermost module does."""
    modules = _only(nn.Module, found)
    inner = {id(child) for module in modules for _, child in _table(module, private.CHILDREN)}
    seen: set[int] = set()
    for root in sorted(modules, key=lambda module: id(module) in inner):
        holder, stack = None, [("", root)]
        while stack:
            prefix, module = stack.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            holder = holder or _holder(root, paths)
            for kind, table in (("parameters", private.PARAMETERS), ("buffers", private.BUFFERS)):
                for name, tensor in _table(module, table):
                    if is_a(tensor, torch.Tensor):
                        yield tensor, Owner(kind, prefix + name, holder)
            stack += [(f"{prefix}{name}.", child) for name, child in _table(module, private.CHILDREN)][::-1]


def _table(module: Any, table: str) -> list[tuple[str, Any]]:
    pairs = entries(namespace(module).get(table))
    return [(name, item) for name, item in pairs if type(name) is str and item is not None]


def _state(optimizer: Any, owners: dict[int, Owner], holder: str) -> Iterator[tuple[torch.Tensor, Owner]]:
    for parameter, state in entries(namespace(optimizer).get("state")):
        of = f" of {owners[id(parameter)].name}" if id(parameter) in owners else ""
        for key, item in entries(state):
            name = f"{class_name(optimizer)} {key if type(key) is str else key_text(key)}{of}"
            for tensor in tensors_within(item):
                yield tensor, Owner("optimizer", name, holder)


def _by_path(item: Any, paths: Paths) -> Owner:
    path = paths.to(item)
    if path is None:
        return Owner("unknown", "held inside torch or an extension", _NO_VARIABLE)
    return Owner("graphs" if path.through_graph else "variables", path.expression, path.scope)


def _holder(item: Any, paths: Paths) -> str:
    path = paths.to(item)
    if path is None:
        return f"a {class_name(item)} in {_NO_VARIABLE}"
    return f"{path.expression}: {path.scope}" if path.through_graph else str(path)
