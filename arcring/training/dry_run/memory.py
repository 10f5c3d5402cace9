"""A rank's peak memory over a run, and flags that make the run fit. Measured steps give what they can."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from arcring.config.settings import flag
from arcring.config.values import Values, build, flatten
from arcring.data.batches import Lengths, share_out
from arcring.inference.plan import batch_bytes
from arcring.models.family import Family, family_of
from arcring.runtime.device import compute_dtype
from arcring.runtime.world import Topology, World
from arcring.training.capacity import Bytes, capacity, in_use, peak_in_use, weight_bytes
from arcring.training.setup import Setup
from arcring.training.validation import validation_episodes

HEAP_FRAGMENTATION = 1.25
"""Over a long run on the CPU, batches of changing sizes leave more holes in the heap than a few steps do."""
HOST_BYTES_PER_TOKEN = 1000
"""The batches that are prepared ahead."""
OTHER_HOST_BYTES = 24 << 20
"""The threads and modules of saving and logging."""
ADVICE_MARGIN = 1.1
SMALLEST_TOKEN_BUDGET = 256
SMALLEST_WIDTH = 32


class Phases(NamedTuple):
    """What a run does besides its steps, in the order of `Cadence.all_of`."""

    saves: bool = False
    validates: bool = False
    evaluates: bool = False


def extrapolate(points: Sequence[tuple[float, float]], x: float, least_slope: float) -> float:
    """A cost that never falls as x grows: between the measured points, and on a straight line beyond them."""
    xs, ys = np.array(sorted(points), float).T
    ys = np.maximum.accumulate(ys)
    earlier = np.flatnonzero(1.5 * xs < xs[-1])  # The slope between two close points would be all noise.
    slope = (ys[-1] - ys[earlier[-1]]) / (xs[-1] - xs[earlier[-1]]) if len(earlier) else 0
    return float(np.interp(x, xs, ys) + max(slope, least_slope) * max(0, x - xs[-1]))


def fullest_pass(batches: Sequence[Lengths], family: Family, topology: Topology) -> tuple[float, int]:
    """The most values that a rank keeps for one backward pass, by the family's estimate, and the most passes."""
    values, passes = 0.0, 1
    for lengths in batches:
        shares = share_out(lengths, topology, family.settings.speed.token_budget)
        saved = np.array(lengths) @ family.activations().saved
        values = max(values, *(saved[share].sum() / topology.ring_size for share in shares))
        passes = max(passes, len(shares) // topology.rings)
    return values, passes


class Memory:
    """Foretells the peak for a run's settings, and for changes of them. Making it is collective.

    The family estimates a step's activations, and the recorded steps show what such an estimate comes to in fact.
    """

    def __init__(self, setup: Setup, world: World, topology: Topology) -> None:
        self._setup, self._settings, self._world, self._topology = setup, setup.record.settings, world, topology
        self._family, task_rows = family_of(self._settings), 1 + len(setup.record.task_keys)
        self._itemsize = compute_dtype(self._settings.speed.precision, world.device).itemsize
        self.parameters = self._family.count_parameters(task_rows)
        self._parameters_at = cache(lambda **sizes: self._changed(sizes).count_parameters(task_rows))
        self.available, self._at_start = capacity(world), in_use(world)
        self._besides_weights = self._at_start.device
        self._steps: list[tuple[float, float]] = []
        """For each recorded step, the estimated bytes of its activations and the measured ones."""
        self._test_tokens = [
            np.array([self._family.tokenizer.lengths(episode) for episode in episodes]).sum(1)
            for each in setup.eval_sets
            if (episodes := validation_episodes(each.tasks, self._settings, {}))
        ]

    def _changed(self, changes: Values) -> Family:
        return family_of(build(flatten(self._settings) | changes)) if changes else self._family

    def record(self, lengths: Lengths) -> None:
        """Collective. Note the peak after a real step on these lengths."""
        weights = weight_bytes(self._family, self.parameters, self._world)
        if not self._steps:
            self._besides_weights = in_use(self._world).device - weights.at_rest
        values, passes = fullest_pass([lengths], self._family, self._topology)
        others = self._besides_weights + weights.at_rest + weights.in_step(accumulates=passes > 1)
        self._steps.append((self._itemsize * values, peak_in_use(self._world) - others))

    def peak(self, batches: Sequence[Lengths], phases: Phases, changes: Values | None = None) -> Bytes:
        """That of a run whose fullest micro-batches are `batches`, with `changes` to its settings."""
        family, world = self._changed(changes := changes or {}), self._world
        sizes = {name: value for name, value in changes.items() if hasattr(family.settings.model, name)}
        weights = weight_bytes(family, self._parameters_at(**sizes) if sizes else self.parameters, world)
        ring_size = changes.get("ring_size", self._topology.ring_size)
        values, passes = fullest_pass(
            batches, family, replace(self._topology, rings=world.size // ring_size, ring_size=ring_size)
        )
        step = weights.in_step(accumulates=passes > 1 or family.settings.training.grad_accum != 1)
        if self._steps and not sizes:
            # While the gradients set the peak, it does not show what more tokens will cost. Hence the least slope.
            step += extrapolate(self._steps, self._itemsize * values, least_slope=1)
            resting = self._besides_weights + weights.at_rest
        else:
            step += self._itemsize * values
            resting = self._at_start.device + weights.at_rest
        evaluation = 0.0
        if self._test_tokens and (phases.validates or phases.evaluates):
            evaluation = weights.unsharded + self._itemsize * self._evaluation_values(family, ring_size, phases)
        tokens = max(np.sum(lengths) for lengths in batches) / world.size
        on_host = weights.state * phases.saves + HOST_BYTES_PER_TOKEN * tokens + OTHER_HOST_BYTES
        building = self._at_start.host + weights.building
        if world.device.type == "cpu":
            both = max(resting + max(HEAP_FRAGMENTATION * step, evaluation) + on_host, building)
            return Bytes(both, both)
        return Bytes(resting + max(step, evaluation), max(self._at_start.host + on_host + weights.offloaded, building))

    def _evaluation_values(self, family: Family, ring_size: int, phases: Phases) -> float:
        """The most activations that validation or generation holds."""
        settings, sizes, size = family.settings, family.activations(), family.settings.training.batch_size
        batches = [each[start : start + size] for each in self._test_tokens for start in range(0, len(each), size)]
        longest = max(tokens.max() for tokens in batches)
        validated = max(tokens.sum() for tokens in batches) / self._world.size
        validated = max(min(validated, settings.speed.token_budget or validated), longest / ring_size)
        per_token, answer = sizes.cached + sizes.passing, settings.model.max_side**2
        test_inputs = max(each.tasks.test_counts.sum() for each in self._setup.eval_sets)
        asked = test_inputs * settings.inference.views * (longest + answer) / self._world.size
        room = settings.inference.generate_tokens or batch_bytes(self._world.device) / self._itemsize / per_token
        return float(max(2 * sizes.passing * validated, phases.evaluates * per_token * min(asked, room)))

    def fits(self, lengths: Lengths, saves: bool = False) -> bool:
        return self._fullness(self.peak([lengths], Phases(saves))) <= 1

    def _fullness(self, needed: Bytes) -> float:
        return float(max(needed.device / self.available.device, needed.host / self.available.host))

    def flags_to_fit(self, batches: Sequence[Lengths], phases: Phases) -> list[str] | None:
        """As few as will do, or None if none help."""

        def fullness(changes: Values) -> float:
            return ADVICE_MARGIN * self._fullness(self.peak(batches, phases, changes))

        changes: Values = {}
        for change in self._savings():
            if fullness(changes | change) <= fullness(changes):
                changes |= change
            if fullness(changes) <= 1:
                break
        else:
            return None
        for name in reversed(list(changes)):  # A later change may have made an earlier one needless.
            if fullness(rest := {key: value for key, value in changes.items() if key != name}) <= 1:
                changes = rest
        tokens = max(np.sum(lengths) for lengths in batches) // self._world.size
        while changes.get("token_budget", tokens) < tokens:
            if fullness(larger := changes | {"token_budget": 2 * changes["token_budget"]}) > 1:
                break
            changes = larger
        values = flatten(self._settings)
        return [word for name, value in changes.items() if value != values[name] for word in _words(name, value)]

    def _savings(self) -> Iterator[Values]:
        """Changes that save memory, and first those that leave the result as it is."""
        settings, setup = self._settings, self._setup
        yield {"token_budget": min(SMALLEST_TOKEN_BUDGET, settings.speed.token_budget or SMALLEST_TOKEN_BUDGET)}
        yield {"generate_tokens": 16 * SMALLEST_TOKEN_BUDGET}
        yield {"ring_size": self._world.size}
        yield {"reshard_after_forward": True}
        if self._family.can_recompute:
            yield {"recompute": "block"}
        if self._world.device.type == "cuda":
            yield {"cpu_offload": not settings.launch.cpu_offload}
        yield {"optimizer_dtype": "bfloat16"}
        yield {"ema_decay": 0.0}
        model, divisor = settings.model, 2
        can_shrink = setup.resumed is None and setup.parent is None and not (model.model_class or model.pretrained)
        while can_shrink and model.width // divisor >= SMALLEST_WIDTH:
            yield {name: max(1, getattr(model, name) // divisor) for name in ("width", "heads", "feed_forward_width")}
            divisor *= 2


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), str(value)]
