"""Share episodes out by their cost. Work is counted in query-key pairs."""

import heapq
from collections.abc import Sequence

import numpy as np

TOKEN_WORK = 400  # A token's projections and feed-forward in one layer of a narrow model.
SEND_WORK = 40  # Sending one key and value to one rank.
PIECE_WORK = 4000  # The extra kernel calls for one more piece of an episode.
SLACK = 0.02  # How far above the mean a rank may be loaded for free.


def episode_cost(encoder_length: int, decoder_length: int) -> float:
    """The work of one encoder layer and one decoder layer on an episode."""
    return sum(_costs(encoder_length, decoder_length))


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


def choose_ranks(encoder_lengths: Sequence[int], decoder_lengths: Sequence[int], ring_size: int) -> list[list[int]]:
    """For each episode, the ranks that share it equally: as few as keep every kind of work even.

    Episodes are placed from the largest down. Each takes the number of ranks for which the growth of the busiest
    rank's work, plus the price of splitting, is least.
    """
    episodes = list(zip(encoder_lengths, decoder_lengths, strict=True))
    chosen = [[0] for _ in episodes]
    if ring_size == 1 or not episodes:
        return chosen
    costs = np.array([_costs(*episode) for episode in episodes])  # (episodes, kinds)
    peaks = costs.sum(0) * ((1 + SLACK) / ring_size)
    loads = np.zeros((ring_size, costs.shape[1]))
    extra = np.arange(ring_size)  # Row n of the tables below is about using n + 1 ranks.
    for episode in np.argsort(-costs.sum(1), kind="stable"):
        shares = costs[episode] / (extra[:, None] + 1)
        # Among ranks with room, prefer the one that is idlest in the kinds of work that this episode brings.
        idlest = np.argsort((loads * (costs[episode] / (peaks + 1))).sum(1), kind="stable")
        excess = np.maximum(loads[idlest] + shares[:, None] - peaks, 0).sum(2)  # (extra ranks, ranks)
        price = SEND_WORK * (2 * episodes[episode][0] + episodes[episode][1]) + PIECE_WORK
        best = int((np.sort(excess).diagonal() + price * extra).argmin())
        ranks = idlest[np.argsort(excess[best], kind="stable")[: best + 1]]
        loads[ranks] += shares[best]
        peaks = np.maximum(peaks, loads.max(0))
        chosen[episode] = sorted(ranks.tolist())
    return chosen


def _costs(encoder: int, decoder: int) -> tuple[float, ...]:
    """Ranks wait for each other in every attention, so a surplus of one kind of work does not make up for another."""
    return encoder**2, decoder * (decoder + 1) / 2, decoder * encoder, TOKEN_WORK * encoder, TOKEN_WORK * decoder
