"""Tokens are part of the checkpoint format. The checksums are of the tokens that the release of format 1 made."""

import zlib

import numpy as np
import pytest

from arcring.config.settings import EpisodeSettings, ModelSettings
from arcring.data.augmentation import View, draw_colours
from arcring.data.batches import EpisodeTokens
from arcring.data.episodes import Episode
from arcring.data.sampler import Sampler
from arcring.models.grid.tokenizer import Tokenizer
from arcring.tasks.corpus import Corpus
from arcring.tasks.draws import Draws
from arcring.tasks.sources import load_source
from arcring.tasks.task import Pair

EVERYTHING = dict.fromkeys(["neighbours", "reflections", "objects", "copy_head", "view_embedding"], True)


def checksum(tokenizer, episodes):
    total = zlib.crc32(tokenizer.named_symbols.astype("<i4").tobytes())
    for episode in episodes:
        tokens = EpisodeTokens(*(part.astype(np.int32) for part in tokenizer.packed([episode])))
        for part in tokens:
            total = zlib.crc32(part.astype("<i4").tobytes(), total)
    return total


def awkward_episode(number):
    """Thin and tiny grids with few colours, in which counts often tie."""
    draws = Draws("awkward", number)

    def grid():
        side, colours = (1, 2, 3, 4, 6, 13)[draws.below(6)], draws.sample(10, 1 + draws.below(4))
        height, width = 1 + draws.below(side), 1 + draws.below(side)
        return np.array([[colours[draws.below(len(colours))] for _ in range(width)] for _ in range(height)], np.uint8)

    pairs, view = draws.below(3), View(draws.below(8), draw_colours(range(1, 10), draws))
    context = [Pair(grid(), grid()) for _ in range(pairs)]
    return Episode(context, range(1, pairs + 1), grid(), grid() if number % 5 else None, view, 100 * number)


def test_real_tasks():
    model = ModelSettings(**EVERYTHING, query_in="encoder", task_embedding=True, upright_share=0.33)
    sampler = Sampler(Corpus([(load_source("arc1:train"), 1)], 30), model, EpisodeSettings(context_pairs=1), 0, {})
    assert checksum(Tokenizer(model), sampler.episodes(0, 400)) == 2572835233


@pytest.mark.parametrize(("query_in", "expected"), [("encoder", 1900519725), ("decoder", 3849836)])
def test_awkward_grids_and_task_rows_beyond_16_bits(query_in, expected):
    tokenizer = Tokenizer(ModelSettings(**EVERYTHING, query_in=query_in, max_side=13))
    assert checksum(tokenizer, [awkward_episode(number) for number in range(600)]) == expected
