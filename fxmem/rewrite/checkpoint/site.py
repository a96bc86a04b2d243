"""What one checkpoint region learns from its calls."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

from fxmem.rewrite.state.bytecode_refs import References

logger = logging.getLogger("fxmem")


@dataclass(eq=False)
class Site:
    """What is known of one region, and learnt from its calls."""

    name: str
    proven: bool = False  # a call has shown that it can be recomputed
    overwritten: frozenset[int] = frozenset()  # the inputs that it writes to, which are therefore copied
    copies_buffers: bool = False  # it writes to large ones
    communicates: bool | None = None  # with other ranks; None until a call has had any
    parts: dict[int, Site] = field(default_factory=dict)  # of the sharded modules in it
    calls: int = 0  # in real forward passes
    is_verified: bool = False  # a backward has found its inputs and weights as forward had read them
    expects_bypass: bool = False  # code in it or around it names `.data`, NumPy or a storage
    has_effects: bool = False  # some call had one
    learnt: tuple[References, ...] = ()  # what the functions name that only its calls have led to
    kept: bool = False  # its last call kept its activations, and the next is likely to
    keeps: str | None = None  # why all its calls do
    warned: bool = False

    def warn(self, text: str) -> None:
        if not self.warned:
            self.warned = True
            logger.warning("The region %s %s.", self.name, text)
