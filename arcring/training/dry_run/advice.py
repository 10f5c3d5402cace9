"""Flags that make a run fit in memory."""

from collections.abc import Callable, Iterator

from arcring.config.settings import Settings, flag
from arcring.config.values import Values, flatten
from arcring.runtime.world import World

SMALLEST_TOKEN_BUDGET = 256
SMALLEST_WIDTH = 32


def find_flags(
    settings: Settings,
    world: World,
    fullness: Callable[[Values], float],
    tokens: int,
    can_recompute: bool,
    can_shrink: bool,
) -> list[str] | None:
    """Few flags that bring `fullness`, the share of memory in use, down to 1. `tokens` is a rank's largest batch."""
    values = flatten(settings)
    changes: Values = {}
    for change in _changes(settings, world, can_recompute, can_shrink):
        if fullness(changes | change) <= fullness(changes):
            changes |= change
        if fullness(changes) <= 1:
            break
    else:
        return None
    for name in reversed(list(changes)):  # A later change may have made an earlier one needless.
        if fullness(rest := {key: value for key, value in changes.items() if key != name}) <= 1:
            changes = rest
    while (budget := changes.get("token_budget", tokens)) < tokens and fullness(
        changes | {"token_budget": 2 * budget}
    ) <= 1:
        changes["token_budget"] *= 2
    return [word for name, value in changes.items() if value != values[name] for word in _words(name, value)]


def _changes(settings: Settings, world: World, can_recompute: bool, can_shrink: bool) -> Iterator[Values]:
    """First those that leave the result as it is."""
    yield {"token_budget": min(SMALLEST_TOKEN_BUDGET, settings.speed.token_budget or SMALLEST_TOKEN_BUDGET)}
    yield {"generate_tokens": 16 * SMALLEST_TOKEN_BUDGET}
    yield {"ring_size": world.size}
    yield {"reshard_after_forward": True}
    if can_recompute:
        yield {"recompute": "block"}
    if world.device.type == "cuda":
        yield {"cpu_offload": not settings.launch.cpu_offload}
    yield {"optimizer_dtype": "bfloat16"}
    yield {"ema_decay": 0.0}
    model, divisor = settings.model, 2
    while can_shrink and model.width // divisor >= SMALLEST_WIDTH:
        yield {name: max(1, getattr(model, name) // divisor) for name in ("width", "heads", "feed_forward_width")}
        divisor *= 2


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), str(value)]
