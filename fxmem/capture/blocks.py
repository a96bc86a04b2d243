"""Find a model's repeated blocks from its structure alone."""

from __future__ import annotations

from collections import Counter

from torch import nn

from fxmem.step import Networks

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NEVER_CALLED = (nn.Module.forward, nn.ParameterList.forward)
# The parts of torch.nn that are made of other layers.
_COMPOSITES = (
    nn.Sequential,
    *(nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder),
    *(nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
)


def is_layer(module: nn.Module) -> bool:
    """Is this one of torch's own layers, which a graph calls and never looks into?"""
    home = type(module).__module__
    return home.startswith(("torch.nn.", "torch.ao.", "torch.jit.")) and not isinstance(module, _COMPOSITES)


def find_blocks(model: nn.Module) -> list[str]:
    """Return the paths of the outermost modules that repeat and are not just a stack of such modules."""
    if isinstance(model, Networks):
        paths = [f"{index}.{path}" for index, network in enumerate(model) for path in find_blocks(network)]
        first = dict(model.named_modules())  # networks may share a part
        return [path for path in paths if path in first]
    structure = _Structure(model)
    found: list[str] = []
    seen: set[int] = set()

    def search(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            if id(child) in seen:
                continue
            seen.add(id(child))
            if structure.is_block(child, parent):
                found.append(prefix + name)
            elif isinstance(child, _CONTAINERS) or not is_layer(child):
                search(child, f"{prefix}{name}.")

    search(model, "")
    return found


class _Structure:
    def __init__(self, model: nn.Module) -> None:
        self._weights: dict[int, tuple[int, int]] = {}
        modules = list(model.modules())
        self._counts = Counter(map(_kind, modules))
        self._stacked: set[object] = set()  # kinds that stand several times in one container
        for module in modules:
            if isinstance(module, _CONTAINERS):
                kinds = Counter(_kind(child) for child in module.children() if self._is_heavy(child))
                self._stacked.update(kind for kind, count in kinds.items() if count > 1)

    def is_block(self, module: nn.Module, parent: nn.Module) -> bool:
        if not _is_composite(module) or not self._weigh(module)[0]:
            return False
        member = isinstance(parent, _CONTAINERS)
        if self._counts[_kind(module)] < 2 and not (member and self._is_heavy(module)):
            return False
        children = list(module.children())
        if len(children) > 1 and len(set(map(_kind, children))) == 1 and self._is_heavy(children[0]):
            return False
        # A member is a stage only through a stack of its own: experts lie deeper, and leave it a block.
        holders = [module, *children] if member else module.modules()
        stacked = sum(
            self._weigh(child)[0]
            for holder in holders
            if isinstance(holder, _CONTAINERS)
            for child in holder.children()
            if _kind(child) in self._stacked
        )
        if member and _kind(module) not in self._stacked and self._counts[_kind(module)] < 2:
            return not any(_kind(inner) in self._stacked for inner in module.modules())
        return 2 * stacked < self._weigh(module)[0]

    def _is_heavy(self, module: nn.Module) -> bool:
        """A convolution with its norm and activation is a part of a block; a block has more."""
        return _is_composite(module) and self._weigh(module)[1] >= 2

    def _weigh(self, module: nn.Module) -> tuple[int, int]:
        """Return the number of parameter elements, and of weight matrices."""
        if id(module) not in self._weights:
            parts = [(p.numel(), int(p.dim() > 1)) for p in module.parameters(recurse=False)]
            parts += map(self._weigh, module.children())
            self._weights[id(module)] = (sum(part[0] for part in parts), sum(part[1] for part in parts))
        return self._weights[id(module)]


def _is_composite(module: nn.Module) -> bool:
    if is_layer(module) or type(module).forward in _NEVER_CALLED:
        return False
    return any(True for _ in module.children()) or sum(1 for _ in module.parameters()) > 2


def _kind(module: nn.Module) -> object:
    if type(module) is nn.Sequential:
        return tuple(type(child) for child in module)
    return type(module)
