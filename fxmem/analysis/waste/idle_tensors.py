"""Find the stretches of a step in which a storage is alive for nothing, and say why each is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate

from fxmem._utils.units import MIB, format_bytes
from fxmem.analysis import Lifetime, Prediction, Timeline
from fxmem.analysis.growth import outgrown
from fxmem.analysis.mixed_batches import MixedTimeline
from fxmem.analysis.reserved_memory import simulate_cache
from fxmem.analysis.waste import unused_autograd
from fxmem.analysis.waste.findings import Finding, Waste, mention, storing_line
from fxmem.analysis.waste.idle_checkpointing import idle_checkpointing
from fxmem.analysis.waste.summed_losses import summed_losses
from fxmem.analysis.waste.suspect import Idle, Suspect, line_of
from fxmem.analysis.waste.unused_gradients import unused_gradients
from fxmem.devices.allocator import MIN_BLOCK, round_up
from fxmem.graph import Category, Operation, Phase, Site, Storage, is_within

# What does not accumulate is worth a finding from this share of the tensors at the peak, or from this size.
_SMALLEST_SHARE = 0.01
_ALWAYS_FROM = 16 * MIB
_LARGEST_NUMBER = 8  # bytes
_ZEROING = ("aten.zero_", "aten._foreach_zero_")
_MADE_BY_THE_STEP = (Category.ACTIVATIONS, Category.TEMPORARIES)


def find_waste(prediction: Prediction) -> Waste:
    """Return what the predicted loop holds for nothing. It runs none of the user's code."""
    timeline = prediction.timeline
    loop = _Loop(timeline)
    findings, saving = loop.weigh(loop.suspects())
    return Waste(
        findings,
        saving,
        cache=simulate_cache(timeline) if timeline.card else None,
        batches=timeline.batches() if isinstance(timeline, MixedTimeline) else None,
        own_step=loop.is_own,
    )


def _total(storages: Iterable[Storage]) -> int:
    return sum(storage.nbytes for storage in storages)


def _is_forward(op: Operation) -> bool:
    in_model = op.phase is Phase.FORWARD and op.site.module is not None
    weighted = op.phase is not Phase.BACKWARD and any(s.category is Category.PARAMETERS for s in op.tracks)
    return bool(op.target and op.allocates) and (in_model or weighted)


class _Loop:
    """One steady step, read as a circle: what it leaves alive goes on as a resident of the next."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.operations = timeline, timeline.operations
        self.start, self.end = timeline.step.placeholders, len(self.operations) - 1
        self.calls = self.operations[self.start :]
        self.is_own = any(op.caller for op in self.calls)
        self.lives = {life.storage: life for life in timeline.lifetimes}
        self.makers = {s: op for op in (*timeline.recording.warmup, *self.calls) for s in op.allocates}
        self.successors = dict(timeline.handover.pairs)
        self._forwards = list(accumulate(map(_is_forward, self.operations), initial=0))
        tensors = timeline.peak_bytes - timeline.breakdown[Category.OVERHEAD.value]
        self._smallest = max(1, min(_SMALLEST_SHARE * tensors, _ALWAYS_FROM))
        self._untouched = [
            life.storage
            for life in timeline.lifetimes
            if life.released is None and not self._is_used(life) and life.born < self.start
            if life.storage.category in _MADE_BY_THE_STEP
        ]
        self._twins: dict[Storage, Storage] = {}  # of what each step adds: what the first step added
        waiting = defaultdict(list)
        for storage in self._untouched:
            waiting[storage.nbytes, storage.site].append(storage)
        for storage in timeline.handover.unclaimed:
            if twins := waiting[storage.nbytes, storage.site]:
                self._twins[storage] = twins.pop()

    def suspects(self) -> list[Suspect]:
        found = list(self._accumulating())
        if self.is_own:
            found += [*self._unused_graphs(), *self._gradients()]
            found += self._held({idle.storage for suspect in found for idle in suspect.idle})
            found += summed_losses(self.timeline)
        return [*found, *unused_gradients(self.timeline), *idle_checkpointing(self.timeline, self._smallest)]

    @cached_property
    def _retains(self) -> bool:
        """Whether backward leaves its graph whole: no saved tensor goes while it runs."""
        backward = [at for at, op in enumerate(self.operations) if op.target and op.phase is Phase.BACKWARD]
        saved = [
            life
            for life in self.lives.values()
            if life.storage.category is Category.ACTIVATIONS and life.born >= self.start
            if self.operations[life.last_used].phase is Phase.BACKWARD
            if self.operations[life.born].phase is not Phase.BACKWARD
        ]
        return bool(saved) and all(life.released is None or life.released >= backward[-1] for life in saved)

    def _is_used(self, life: Lifetime) -> bool:
        return life.last_used >= self.start

    def _made_at(self, storage: Storage) -> Site:
        return line_of(self.makers[storage])

    def _spans_a_forward(self, idle: Idle) -> bool:
        return self._forwards[idle.last + 1] > self._forwards[idle.first]

    def _idle(self, storage: Storage) -> list[Idle]:
        """Return the stretches from the last use of a storage to its release, in this step and the next."""
        life = self.lives[storage]
        last = self.end if life.released is None else life.released
        stretches = [Idle(storage, life.last_used + 1 if self._is_used(life) else 0, last)]
        if later := self.successors.get(storage) or self._twins.get(storage):
            if self._is_used(self.lives[later]):
                return []
            stretches += self._idle(later)
        return [idle for idle in stretches if idle.first <= idle.last]

    def _all_idle(self, storages: Iterable[Storage]) -> list[Idle]:
        return [idle for storage in storages for idle in self._idle(storage)]

    def _accumulating(self) -> Iterator[Suspect]:
        """Yield what each step adds: losses with their graphs, then whatever else is left."""
        handover = self.timeline.handover
        added = dict.fromkeys(handover.unclaimed if handover.growth > 0 else ())
        losses = {s: self.makers[s] for s in added if s.has_graph and unused_autograd.is_number(s)}
        sums = unused_autograd.running_sums(self.timeline.recording.warmup, self.calls)
        by_line: dict[Site, list[Storage]] = defaultdict(list)
        for loss, op in (losses | sums).items():
            by_line[line_of(op) if loss in sums else storing_line(line_of(op))].append(loss)
        holding = self.calls if self._retains else unused_autograd.unused_operations(self.calls)
        for site, kept in by_line.items():
            tied = set().union(*(unused_autograd.lineage(holding, loss) for loss in kept))
            held = [storage for storage in added if storage in tied]
            added = {storage: None for storage in added if storage not in tied}
            yield self._kept_loss(site, kept, held)

        # A list of detached numbers is the usual way to log without waiting for the GPU.
        groups: dict[Site, list[Storage]] = defaultdict(list)
        for storage in added:
            if storage.nbytes > _LARGEST_NUMBER:
                groups[self._made_at(storage)].append(storage)
        for made, storages in groups.items():
            replaced = (s for s in handover.unreplaced if self._made_at(s) == made)
            if (growth := min(_total(storages) - _total(replaced), handover.growth)) > 0:
                yield self._growth(made, storages, growth)

    def _kept_loss(self, site: Site, losses: list[Storage], held: list[Storage]) -> Suspect:
        weighty = any(storage not in losses for storage in held)
        cost = (
            "a step, with the tensors that the graph saved"
            if weighty
            else "a step. Backward has freed the saved tensors, but the graph's nodes pile up on the host"
        )
        message = (
            f"The loss of {mention(site, site)} is kept with its autograd graph: ",
            f" {cost}. Keep loss.item() instead.",
        )
        return Suspect(
            "loss_graph", site, message, self._all_idle(held), _total(held), _total(held or losses)
        )

    def _growth(self, made: Site, storages: list[Storage], growth: int) -> Suspect:
        site = storing_line(made) if self.is_own else made
        origin = "" if site == made else f", made by {mention(made, site)}"
        fix = "Keep only what you need" + (", on the host." if self.timeline.card else ".")
        if any(storage.has_graph for storage in storages):
            fix = f"It is still tied to its autograd graph, so detach it. {fix}"
        if not outgrown(self.timeline.step, self.timeline.handover).keys().isdisjoint(storages):
            fix = f"The old and the new tensor are alive at once, so it counts twice. {fix}"
        end = f"Memory runs out within {(self.timeline.steps_until_full or 0) + 1:,} steps."
        message = ("Each step leaves ", f" more behind, at {mention(site, site)}{origin}. {end} {fix}")
        return Suspect("growth", site, message, self._all_idle(storages), growth, growth)

    def _unused_graphs(self) -> Iterator[Suspect]:
        groups: dict[Site, list[Storage]] = defaultdict(list)
        for storage, site in unused_autograd.unused_graphs(self.calls).items():
            if storage in self.lives:
                groups[site].append(storage)
        trained = {op.caller for op in self.calls if op.differentiated}
        for site, storages in groups.items():
            idle = map(self._after_the_call, self._all_idle(storages))
            if site in trained:
                message = (
                    f"Part of what {mention(site, site)} computes reaches no backward, yet autograd saves ",
                    " for it. Leave that part out, or run it under torch.no_grad().",
                )
            else:
                message = (
                    f"No backward follows {mention(site, site)}, yet autograd saves ",
                    " for one. Run it under torch.no_grad(); model.eval() does not do that.",
                )
            yield Suspect(
                "missing_no_grad", site, message, [each for each in idle if each.first <= each.last]
            )

    def _after_the_call(self, idle: Idle) -> Idle:
        """Leave out the rest of the module call that took a storage as its argument, and so holds it."""
        if idle.first == 0:
            return idle
        user, made_in = self.operations[idle.first - 1], self.makers[idle.storage].site.module
        if user.site.module is None:
            return idle
        parts = user.site.module.split(".")
        around = (".".join(parts[:count]) for count in range(len(parts) + 1))
        module = next((path for path in around if not is_within(made_in, path)), None)
        first = idle.first
        while module is not None and first <= idle.last:
            op = self.operations[first]
            if not is_within(op.site.module, module) or op.caller not in (user.caller, None):
                break
            first += 1
        return idle._replace(first=first)

    def _gradients(self) -> Iterator[Suspect]:
        """Yield the gradients that are alive through a forward after their last use."""
        gradients = [s for s in self.lives if s.category is Category.GRADIENTS]
        uses: dict[Storage, list[int]] = {storage: [] for storage in gradients}
        for index, op in enumerate(self.calls, self.start):
            for storage in uses.keys() & {*op.reads, *op.writes}:
                uses[storage].append(index)
        freed: list[Idle] = []
        zeroed: list[Idle] = []
        zeroing = None
        for storage in gradients:
            zeros = [at for at in uses[storage] if str(self.operations[at].target).startswith(_ZEROING)]
            if zeros and self.lives[storage].born < self.start:
                zeroing = line_of(self.operations[zeros[0]])
                zeroed += self._zeroed(storage, uses[storage], zeros[0])
            elif self.lives[storage].born >= self.start:
                freed += self._idle(storage)
        if zeroing is not None and any(map(self._spans_a_forward, zeroed)):
            message = (
                f"{mention(zeroing, zeroing)} keeps ",
                " of gradients through the next forward, as zeros. Call optimizer.zero_grad(), with its "
                "default set_to_none=True, straight after optimizer.step().",
            )
            yield Suspect("last_gradients", zeroing, message, zeroed)
        if late := [idle for idle in freed if self._spans_a_forward(idle)]:
            site = line_of(next(filter(_is_forward, self.operations[late[0].first :])))
            message = (
                "",
                f" of used gradients are still alive during {mention(site, site)}. "
                "Call optimizer.zero_grad() straight after optimizer.step().",
            )
            yield Suspect("last_gradients", site, message, freed)

    def _zeroed(self, gradient: Storage, uses: list[int], zeroing: int) -> list[Idle]:
        """Return the stretches from the last use before the zeroing to the first addition after it."""
        at = uses.index(zeroing)
        # The addend would have become the gradient, so the addition itself holds one too many.
        first, last = uses[at - 1] + 1, uses[(at + 1) % len(uses)]
        if first <= last:
            return [Idle(gradient, first, last)]
        return [Idle(gradient, first, self.end), Idle(gradient, 0, last)]

    def _outlasts_its_line(self, idle: Idle) -> bool:
        """Say whether only the loop can be holding a storage, and not a forward, autograd or an optimizer."""
        if idle.last >= self.end or idle.first == 0:
            return True
        calls = (self.operations[at] for at in range(idle.last + 1, self.end))
        following = next((op for op in calls if op.target is not None), None)
        used, released = self.operations[idle.first - 1], self.operations[idle.last]
        if following is not None and following.phase is released.phase is Phase.BACKWARD:
            return False
        return used.caller != released.caller or self._is_called_again(idle)

    def _is_called_again(self, idle: Idle) -> bool:
        line = self.operations[idle.last].caller
        return any(op.caller not in (line, None) for op in self.operations[idle.first : idle.last])

    def _held(self, explained: set[Storage]) -> Iterator[Suspect]:
        """Yield what the loop's own variables hold after its last use."""
        groups: dict[tuple[str, Site], list[Idle]] = defaultdict(list)
        made = [storage for storage, life in self.lives.items() if life.born >= self.start]
        for storage in (*made, *self._untouched):
            if storage in explained or storage.category not in _MADE_BY_THE_STEP or self._is_cast(storage):
                continue
            idle = [each for each in self._idle(storage) if self._outlasts_its_line(each)]
            carried = any(each.storage is not storage and self._spans_a_forward(each) for each in idle)
            groups["last_output" if carried else "held", self._made_at(storage)] += idle
        for (kind, site), idle in groups.items():
            if idle:
                yield Suspect(kind, site, self._held_message(kind, site, idle), idle)

    def _is_cast(self, storage: Storage) -> bool:
        """Say whether this is a weight in autocast's cache."""
        op = self.makers[storage]
        return storage.name == "_to_copy" and any(s.category is Category.PARAMETERS for s in op.tracks)

    @cached_property
    def _returned(self) -> str:
        """Say what it costs that the step's result is kept, as by `result = step(...)`."""
        idle = self._all_idle(self.timeline.recording.returned & self.lives.keys())
        if not (saving := self._saving(idle)):
            return ""
        return (
            "What the step returns is counted as kept through the next backward, and that sets the peak: a "
            f"loop that drops it at once peaks at {format_bytes(self.timeline.peak_bytes - saving)}. "
        )

    def _held_message(self, kind: str, site: Site, idle: list[Idle]) -> tuple[str, str]:
        origin = f" from {mention(site, site)}"
        saved = any(self.operations[each.first - 1].phase is Phase.BACKWARD for each in idle if each.first)
        retained = saved and self._retains
        graph = " If backward has retain_graph=True, drop that: the graph holds it." if retained else ""
        if kind == "last_output":
            fix = "Do not return or store it; keep a number, such as loss.item()."
            peak = self._returned if any(e.storage in self.timeline.recording.returned for e in idle) else ""
            return "", f"{origin} is still alive during the next step's forward. {peak}{fix}{graph}"
        uses = [each.first - 1 for each in idle if each.first]
        if not uses:
            return "", f"{origin} was kept in the first step, and is not used again. Let go of it."
        used = line_of(self.operations[max(uses)])
        after = "that line" if used == site else mention(used, site)
        return (
            "",
            f"{origin} is not used after {after}, but stays alive. Let go of it there, with del.{graph}",
        )

    def weigh(self, suspects: list[Suspect]) -> tuple[tuple[Finding, ...], int]:
        """Return the suspects that matter as findings, and what fixing them all takes off the peak."""
        smallest = self._smallest
        sized = [
            (suspect, suspect.size or self._size(suspect.idle))
            for suspect in suspects
            if suspect.size or _total(idle.storage for idle in suspect.idle) >= smallest
        ]
        sized = [(suspect, size) for suspect, size in sized if suspect.size or size >= smallest]
        most = self._saving(idle for suspect, _ in sized for idle in suspect.idle)
        findings, kept = [], []
        for suspect, size in sized:
            saving = self._saving(suspect.idle)
            others = (idle for other, _ in sized if other is not suspect for idle in other.idle)
            # Every variable outlives its last use a little. That is waste only if the peak feels it.
            if suspect.kind == "held" and not saving and self._saving(others) == most:
                continue
            if suspect.kind == "summed_losses" and saving < smallest:  # two terms are common, and often free
                continue
            if suspect.kind == "held" and saving < smallest and "site-packages" in suspect.site.file:
                continue  # not worth editing a library for
            site, message = suspect.site, format_bytes(size).join(suspect.message)
            findings.append(
                Finding(suspect.kind, site.file, site.line, size, saving, suspect.growth_bytes, message)
            )
            kept += suspect.idle
        findings.sort(key=lambda each: (-each.growth_bytes, -each.saving_bytes, -each.bytes))
        return tuple(findings), self._saving(kept)

    def _size(self, stretches: list[Idle]) -> int:
        """Return the most that one step's storages hold at a time, without the step before's."""
        new = {idle for idle in stretches if self.lives[idle.storage].born >= self.start}
        return max(max(self._levels(part, 1)) for part in (new, set(stretches) - new))

    def _levels(self, stretches: Iterable[Idle], unit: int) -> list[int]:
        changes = [0] * (self.end + 2)
        counted: dict[Storage, int] = {}  # up to where, since two findings may name one storage
        for storage, start, last in sorted(stretches, key=lambda idle: idle.first):
            if (first := max(start, counted.get(storage, 0))) <= last:
                changes[first] += round_up(storage.nbytes, unit)
                changes[last + 1] -= round_up(storage.nbytes, unit)
                counted[storage] = last + 1
        return list(accumulate(changes[:-1]))

    def _saving(self, stretches: Iterable[Idle]) -> int:
        idle = self._levels(stretches, MIN_BLOCK if self.timeline.card else 1)
        return self.timeline.peak_bytes - max(map(int.__sub__, self.timeline.bytes_at, idle))
