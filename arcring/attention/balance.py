"""Balance episodes over ranks by their cost. Work is counted in query-key pairs, as integers, so all ranks agree."""

import heapq
from collections.abc import Sequence

import numpy as np

# A token's projections and feed-forward in one layer: the layer's weights / (2 * heads * head_dim). The default suits a
# width of about 64. Runs that record no other value depend on it, since the layout decides how sums are rounded.
TOKEN_WORK = 400
SEND_WORK = 50  # Sending one key and value to one rank.
PIECE_WORK = 4000  # The extra kernel calls for one more piece of an episode.
# Candidates for the largest piece of an episode, in thousandths of a rank's mean load.
PIECE_LIMITS = np.array([10**9, 1000, 800, 650, 520, 420, 330, 260, 200, 150, 100, 50])


def episode_cost(encoder_length: int, decoder_length: int, token_work: int = TOKEN_WORK) -> float:
    """The work of one encoder layer and one decoder layer on an episode."""
    return float(sum(_costs(encoder_length, decoder_length, token_work)))


def spread(costs: Sequence[float], parts: int) -> list[list[int]]:
    """Assign items to `parts` parts with even sums, and return each part's item numbers in ascending order."""
    if parts < 1:
        raise ValueError(f"parts must be at least 1, not {parts}.")
    members: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0.0, 0, part) for part in range(parts)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, count, part = loads[0]
        members[part].append(item)
        heapq.heapreplace(loads, (load + costs[item], count + 1, part))
    return [sorted(items) for items in members]


def choose_ranks(
    encoder_lengths: Sequence[int], decoder_lengths: Sequence[int], ring_size: int, token_work: int = TOKEN_WORK
) -> list[list[int]]:
    """For each episode, the ranks that share it equally: as few as keep every kind of work even.

    Each episode is split until no piece exceeds a limit. Taking the largest episode first, its pieces go to the ranks
    that so far have least of the work that it needs. All limits are tried at once. The best is the one whose busiest
    rank finishes first, counting the overhead of the splits.
    """
    episodes = list(zip(encoder_lengths, decoder_lengths, strict=True))
    if ring_size == 1 or not episodes:
        return [[0] for _ in episodes]
    costs = np.array([_costs(*episode, token_work) for episode in episodes], dtype=np.int64)  # (episodes, kinds)
    fractions = (costs / (costs.sum(0) + 1) * 1000 * ring_size).astype(np.int64)  # In the unit of the limits.
    pieces = np.clip(-(-fractions.max(1)[:, None] // PIECE_LIMITS), 1, ring_size)  # (episodes, limits)
    loads = np.zeros((len(PIECE_LIMITS), ring_size, costs.shape[1]), dtype=np.int64)
    holds = np.zeros((len(episodes), len(PIECE_LIMITS), ring_size), dtype=bool)
    for episode in np.argsort(-costs.sum(1), kind="stable"):
        places = (loads @ fractions[episode]).argsort(kind="stable").argsort()
        holds[episode] = places < pieces[episode, :, None]
        loads += holds[episode, ..., None] * (costs[episode] // pieces[episode, :, None, None])
    overheads = np.array([SEND_WORK * (2 * encoder + decoder) + PIECE_WORK for encoder, decoder in episodes])
    best = (loads.max(1).sum(1) + overheads @ (pieces - 1) // ring_size).argmin()
    return [ranks.nonzero()[0].tolist() for ranks in holds[:, best]]


def _costs(encoder: int, decoder: int, token_work: int) -> tuple[int, ...]:
    """The five kinds of work. Each is balanced on its own, since ranks wait for each other in every attention."""
    return encoder**2, decoder * (decoder + 1) // 2, decoder * encoder, token_work * encoder, token_work * decoder
