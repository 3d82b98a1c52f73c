"""A small transformer with random weights, and its paged KV cache. Nothing here uses Fenceline."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch  # type: ignore[import-not-found]

VOCABULARY, LAYERS, HEADS, HEAD_SIZE, MAX_TOKENS = 512, 4, 4, 16, 256
WIDTH = HEADS * HEAD_SIZE
PAGES, PAGE_TOKENS = 64, 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Cache:
    """Layer N has its keys in tensor 2N, and its values in 2N + 1. A page number spans them all."""

    def __init__(self, place: str) -> None:
        shape = (PAGES, PAGE_TOKENS, HEADS, HEAD_SIZE)
        self.tensors = [torch.zeros(shape, device=place) for _ in range(2 * LAYERS)]
        self.page_bytes: int = self.tensors[0][0].nbytes
        self._free = list(range(PAGES))

    @contextmanager
    def allocate(self, tokens: int) -> Iterator[list[int]]:
        """A request's page table. The pages that were freed last go first, and are not cleared."""
        if pages_for(tokens) > len(self._free):
            raise MemoryError("the cache is full; admit fewer requests")
        pages = [self._free.pop() for _ in range(pages_for(tokens))]
        try:
            yield pages
        finally:
            self._free += reversed(pages)

    def synchronize(self) -> None:
        """Transfers are not ordered against kernels, so those that use the cache must end first."""
        if self.tensors[0].is_cuda:
            torch.cuda.current_stream().synchronize()


class Model:
    def __init__(self, seed: int, place: str) -> None:
        generator = torch.Generator().manual_seed(seed)

        def weights(rows: int, columns: int, gain: float = 1) -> torch.Tensor:
            return (torch.randn(rows, columns, generator=generator) * gain / rows**0.5).to(place)

        self.place = place
        self.words = weights(VOCABULARY, WIDTH, VOCABULARY**0.5)
        self.positions = weights(MAX_TOKENS, WIDTH, MAX_TOKENS**0.5)
        # The gain sharpens attention. Were it near uniform, a wrong page would be averaged away.
        self.attention = [weights(WIDTH, 3 * WIDTH, gain=2) for _ in range(LAYERS)]
        self.mix = [weights(WIDTH, WIDTH) for _ in range(LAYERS)]
        self.up = [weights(WIDTH, 4 * WIDTH) for _ in range(LAYERS)]
        self.down = [weights(4 * WIDTH, WIDTH) for _ in range(LAYERS)]
        self.head = weights(WIDTH, VOCABULARY)

    def forward(
        self, tokens: list[int], start: int, cache: Cache, pages: list[int]
    ) -> Iterator[torch.Tensor]:
        """Runs the tokens from position `start`. Yields each layer's output once it is cached."""
        end = start + len(tokens)
        table = torch.tensor(pages, device=self.place)
        at = torch.arange(start, end, device=self.place)
        slots = table[at // PAGE_TOKENS], at % PAGE_TOKENS
        future = torch.arange(end, device=self.place) > at[:, None]
        x = self.words[tokens] + self.positions[at]
        for layer in range(LAYERS):
            keys, values = cache.tensors[2 * layer : 2 * layer + 2]
            projected = torch.layer_norm(x, [WIDTH]) @ self.attention[layer]
            q, keys[slots], values[slots] = projected.view(-1, 3, HEADS, HEAD_SIZE).unbind(1)
            k, v = (tensor[table].flatten(0, 1)[:end] for tensor in (keys, values))
            scores = torch.einsum("qhd,khd->hqk", q, k) / HEAD_SIZE**0.5
            shares = scores.masked_fill(future, -torch.inf).softmax(-1)
            x = x + torch.einsum("hqk,khd->qhd", shares, v).flatten(1) @ self.mix[layer]
            x = x + (torch.layer_norm(x, [WIDTH]) @ self.up[layer]).relu() @ self.down[layer]
            yield x

    def pick(self, output: torch.Tensor) -> int:
        """The likeliest token after the last layer's output."""
        return int((torch.layer_norm(output[-1], [WIDTH]) @ self.head).argmax())

    def next_token(self, tokens: list[int], start: int, cache: Cache, pages: list[int]) -> int:
        *_, output = self.forward(tokens, start, cache, pages)
        return self.pick(output)
