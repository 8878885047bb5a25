"""Which rows each step takes. Every order is a function of the seed and the step alone, so a resumed run goes on
exactly, and a batch is the same for any number of processes.
"""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np

from palm_flash.data.files import Source, arguments, shown

POOL = 16  # batches that are sorted by length together


class Mix:
    """`--data A B --mix 3 1`: the source of each row of a run. Any stretch of rows has each share, to within a few."""

    def __init__(self, data: Source | None, weights: Sequence[float], seed: int = 0) -> None:
        self.names = [] if data is None else list(map(shown, arguments(data)))
        if len(weights) != len(self.names):
            raise ValueError(
                f"--mix has {len(weights)} weights and --data has {len(self.names)} sources; give one weight for each, "
                "and put a glob in quotes so that it stays one source"
            )
        if not weights or not all(type(w) in (int, float) and 0 < w < math.inf for w in weights):
            raise ValueError(f"--mix {' '.join(map(str, weights))}: every weight must be a number above 0")
        exact = [Fraction(str(weight)) for weight in weights]  # so that 3 1 and 0.3 0.1 are the same mix
        self.shares = [float(weight / sum(exact)) for weight in exact]
        self.seed = seed
        # Each source takes its part of the rows that the earlier ones leave, evenly spaced from a random start.
        self._parts = [(weight / sum(exact[source:])).as_integer_ratio() for source, weight in enumerate(exact)]
        self._starts = np.random.default_rng(seed).integers(2**32, size=len(exact)).tolist()

    def counts(self, rows: int) -> list[int]:
        """How many of the run's first `rows` rows each source gives."""
        counts = []
        for (numerator, denominator), start in zip(self._parts, self._starts):
            counts.append((rows * numerator + start % denominator) // denominator)
            rows -= counts[-1]
        return counts

    def place(self, row: int) -> tuple[int, int]:
        """The source of one of the run's rows, and how many rows that source has given before."""
        counts = zip(self.counts(row), self.counts(row + 1))
        return next((source, before) for source, (before, after) in enumerate(counts) if after > before)

    def plan(self, sizes: Sequence[float], rows: int | None) -> list[dict[str, Any]]:
        """For `--dry-run`: the passes over sources of `sizes` rows, in a run of `rows` rows if that is known."""
        return [
            {"data": name, "share": share, "passes": None if rows is None else share * rows / size}
            for name, share, size in zip(self.names, self.shares, sizes)
        ]

    def sha256(self, hashes: Sequence[str]) -> str:
        """The data hash of a run, from those of its sources."""
        return hashlib.sha256(f"{list(hashes)} {self.shares}".encode()).hexdigest()


class Buckets:
    """Each step's examples, by index. A pass shuffles them, sorts pools of them by length, and shuffles the batches.

    The examples that are left over make a smaller batch, or with `drop_last` sit the pass out.
    """

    def __init__(self, lengths: Sequence[int], size: int, seed: int, drop_last: bool = True) -> None:
        self.lengths, self.size, self.seed = np.array(lengths), min(size, len(lengths)), seed
        self.per_pass = len(lengths) // self.size if drop_last else -(-len(lengths) // self.size)
        self._pass: tuple[int, np.ndarray, np.ndarray] = (-1, np.empty(0), np.empty(0))

    def __getitem__(self, step: int) -> list[int]:
        number, place = divmod(step, self.per_pass)
        if self._pass[0] != number:
            random = np.random.default_rng([self.seed, number])
            order = random.permutation(len(self.lengths))[: self.per_pass * self.size]
            pools = np.arange(len(order)) // (POOL * self.size)
            self._pass = number, order[np.lexsort((self.lengths[order], pools))], random.permutation(self.per_pass)
        _, order, batches = self._pass
        return order[batches[place] * self.size :][: self.size].tolist()


class MixedBuckets:
    """`Buckets` for a `Mix`. An index counts through the examples of all sources, one source after another.

    Each source makes passes of its own. Within a pool of steps, the short examples of every source share a batch.
    """

    def __init__(self, lengths: Sequence[Sequence[int]], size: int, mix: Mix) -> None:
        self.lengths, self.size, self.mix = lengths, size, mix
        self.per_pass = -(-sum(map(len, lengths)) // size)  # as many steps as the sources would take if joined
        self._pool: tuple[int, dict[int, list[int]]] = (-1, {})
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # each source's current pass

    def __getitem__(self, step: int) -> list[int]:
        if self._pool[0] != (number := step // POOL):
            edges = [self.mix.counts((number * POOL + place) * self.size) for place in range(POOL + 1)]
            places = np.random.default_rng([self.mix.seed, number]).permutation(POOL).tolist()
            batches: dict[int, list[int]] = {place: [] for place in places}
            for source in range(len(self.lengths)):
                first = sum(map(len, self.lengths[:source]))
                drawn = iter(sorted(self._draw(source, row) for row in range(edges[0][source], edges[-1][source])))
                for place in places:
                    count = edges[place + 1][source] - edges[place][source]
                    batches[place] += [first + index for _, _, index in islice(drawn, count)]
            self._pool = number, batches
        return self._pool[1][step % POOL]

    def _draw(self, source: int, row: int) -> tuple[int, int, int]:
        """(pass, length, index) of a source's row. Sorted so, an example seldom stands beside itself."""
        number, place = divmod(row, count := len(self.lengths[source]))
        if self._orders.get(source, (-1,))[0] != number:
            self._orders[source] = number, np.random.default_rng([self.mix.seed, number, source + 1]).permutation(count)
        index = int(self._orders[source][1][place])
        return number, self.lengths[source][index], index
