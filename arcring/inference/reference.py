"""Generation at its plainest: one episode at a time and no cache. The oracle of tests and benchmarks."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arcring.data.augmentation import COLOURS
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.inference.decoding import Generated, read_answer
from arcring.model.transformer import Transformer
from arcring.tasks.task import Grid


@torch.no_grad()
def generate_uncached(model: Transformer, episode: Episode) -> Generated:
    """The encoder runs once. For each token, the tokenizer and the decoder start again from the first."""
    device = model.feature_embedding.device
    memory = model.encode(torch.from_numpy(model.tokenizer(episode).encoder).to(device), _attend)
    prompt = episode.lengths(model.settings)[1]

    def logits(answer: Grid, position: int) -> Tensor:
        stream = model.tokenizer(episode._replace(answer=episode.view.undo(answer))).decoder
        tokens = torch.from_numpy(stream[: prompt + position + 1]).to(device)
        x, positions = model.embed(tokens)
        for block in model.decoder:
            k, v = block.cross_kv(*memory)  # type: ignore[operator]
            x = block.decode(x, positions, partial(_attend, causal=True), partial(_attend, k=k, v=v))  # type: ignore[operator]
        return model.logits(x[-1:], tokens[-1:])[0]

    shape, size_score = [1, 1], 0.0
    for position in range(SIZE_TOKENS):
        score, index = logits(np.zeros(shape, np.uint8), position)[COLOURS:].log_softmax(0).max(0)
        shape[position], size_score = int(index) + 1, size_score + float(score)
    answer = np.zeros(shape, np.uint8)
    scores = np.zeros((answer.size, COLOURS), np.float32)
    for cell in range(answer.size):
        scores[cell] = logits(answer, SIZE_TOKENS + cell)[:COLOURS].log_softmax(0).cpu().numpy()
        answer.flat[cell] = scores[cell].argmax()
    return read_answer(episode, (shape[0], shape[1]), size_score, scores)


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    if not len(k):
        return torch.zeros_like(q)
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)[0].transpose(0, 1)
