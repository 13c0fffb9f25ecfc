"""Where each step of each sequence lies in the matrices that compiled loops read and write."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Layout:
    """Sequences of one length. Step `t` of sequence `b` is row `t · pitch + b · stride` of a stream."""

    table: np.ndarray | None = None
    leading_axes = 2  # of the inputs, before those of one row at one step

    def __init__(self, steps: int, batch: int, time_major: bool, device: torch.device) -> None:
        self.steps, self.batch, self.rows, self.device = steps, batch, steps * batch, device
        self.axes = (steps, batch) if time_major else (batch, steps)
        self.time_major = time_major
        self.plain_steps = steps  # that the plain loop takes, which goes on through any padding
        self.pitch, self.stride = (batch, 1) if time_major else (1, steps)

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)

    def unpack(self, stream: Tensor, shape: tuple[int, ...]) -> Tensor:
        return stream.view(*self.axes, *shape)

    def sort(self, per_sequence: Tensor) -> Tensor:
        return per_sequence

    def unsort(self, per_sequence: Tensor) -> Tensor:
        return per_sequence

    def spread(self, per_sequence: Tensor) -> Tensor:
        """A stream that holds each sequence's row at all of its steps."""
        return per_sequence.unsqueeze(1 - self.time_major).expand(*self.axes, -1).flatten(0, 1)

    def total(self, stream: Tensor) -> Tensor:
        """Each sequence's sum over its steps."""
        return stream.unflatten(0, self.axes).sum(1 - self.time_major)

    def each_step(self) -> Iterator[slice]:
        """The rows of each step, which belong to the first so many sequences."""
        for t in range(self.steps):
            yield slice(t * self.pitch, t * self.pitch + self.batch * self.stride, self.stride)

    def shares(self, count: int) -> list[int]:
        """Bounds that cut the sequences into `count` ranges of about equal work."""
        return [self.batch * i // count for i in range(count + 1)]

    def cuts(self, rows: int) -> list[int]:
        """Bounds that cut the steps into spans of about so many rows, which are no fewer than the batch."""
        return [*range(0, self.steps, rows // self.batch), self.steps]

    def span(self, start: int, stop: int) -> "Layout":
        return Layout(stop - start, self.batch, self.time_major, self.device)

    def during(self, stream: Tensor, start: int, stop: int) -> Tensor:
        """A view of those steps, whose leading axes flatten to the span's rows."""
        return stream.unflatten(0, self.axes).narrow(1 - self.time_major, start, stop - start)

    def split(self, stream: Tensor, cuts: list[int]) -> Sequence[Tensor]:
        """The stream of each span. Their gradients are joined at once, where each of `during` is padded."""
        parts = stream.unflatten(0, self.axes).split(np.diff(cuts).tolist(), 1 - self.time_major)
        return [part.flatten(0, 1) for part in parts]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """What was `split`."""
        if self.time_major:
            return torch.cat(tuple(parts))
        return torch.cat([part.unflatten(0, (self.batch, -1)) for part in parts], 1).flatten(0, 1)


class PackedLayout(Layout):
    """Real steps only, longest sequence first. `table[t]` is step `t`'s first row and its number of rows."""

    table: np.ndarray
    leading_axes = 1

    def __init__(self, counts: np.ndarray, batch: int, order: Tensor | None, device: torch.device) -> None:
        super().__init__(len(counts), batch, True, device)
        self.table = np.stack([counts.cumsum() - counts, counts], 1).astype(np.int64)
        self.rows, self.order = int(counts.sum()), order

    @classmethod
    def of(cls, packed: PackedSequence) -> "PackedLayout":
        counts = packed.batch_sizes.numpy()
        if counts.sum() != len(packed.data) or (np.diff(counts) > 0).any() or counts[-1] < 1:
            raise ValueError("the PackedSequence's batch_sizes must not grow, and must add up to its data.")
        return cls(counts, int(counts[0]), packed.sorted_indices, packed.data.device)

    def pack(self, x: Tensor) -> Tensor:
        return x

    def unpack(self, stream: Tensor, shape: tuple[int, ...]) -> Tensor:
        return stream.view(self.rows, *shape)

    def sort(self, per_sequence: Tensor) -> Tensor:
        return per_sequence if self.order is None else per_sequence.index_select(0, self.order)

    def unsort(self, per_sequence: Tensor) -> Tensor:
        return per_sequence if self.order is None else per_sequence.index_select(0, self._ranks)

    def spread(self, per_sequence: Tensor) -> Tensor:
        return per_sequence.index_select(0, self._sequence_of_row)

    def total(self, stream: Tensor) -> Tensor:
        return stream.new_zeros(self.batch, stream.shape[1]).index_add_(0, self._sequence_of_row, stream)

    def each_step(self) -> Iterator[slice]:
        return (slice(first, first + count) for first, count in self.table.tolist())

    def shares(self, count: int) -> list[int]:
        # A sequence goes to the range in which the middle of its work lies.
        lengths = np.searchsorted(-self.table[:, 1], -np.arange(self.batch))
        middles = lengths.cumsum() - lengths / 2
        return [*np.searchsorted(middles, np.arange(count) * self.rows / count).tolist(), self.batch]

    def cuts(self, rows: int) -> list[int]:
        return [*np.unique(self.table[:, 0] // rows, return_index=True)[1].tolist(), self.steps]

    def span(self, start: int, stop: int) -> Layout:
        return PackedLayout(self.table[start:stop, 1], self.batch, None, self.device)

    def during(self, stream: Tensor, start: int, stop: int) -> Tensor:
        return stream[self.table[start, 0] : self.table[stop - 1].sum()]

    def split(self, stream: Tensor, cuts: list[int]) -> Sequence[Tensor]:
        return stream.split(np.diff([*self.table[cuts[:-1], 0], self.rows]).tolist())

    @cached_property
    def device_table(self) -> Tensor:
        return torch.from_numpy(self.table).to(self.device)

    @cached_property
    def _ranks(self) -> Tensor:
        assert self.order is not None
        return self.order.argsort()

    @cached_property
    def _sequence_of_row(self) -> Tensor:
        firsts, counts = self.table.T
        return torch.from_numpy(np.arange(self.rows) - firsts.repeat(counts)).to(self.device)


class RaggedLayout(PackedLayout):
    """A padded batch with lengths, packed on the way in and padded with zeros on the way out."""

    leading_axes = 2

    def __init__(self, padded: Layout, lengths: np.ndarray) -> None:
        order = np.argsort(-lengths, kind="stable")
        counts = np.searchsorted(-lengths[order], -np.arange(lengths.max()))
        super().__init__(counts, padded.batch, torch.from_numpy(order).to(padded.device), padded.device)
        self.padded, self.plain_steps = padded, padded.steps
        steps = np.arange(self.steps).repeat(counts)
        rows = steps * padded.pitch + order[np.arange(self.rows) - self.table[steps, 0]] * padded.stride
        self._padded_rows = torch.from_numpy(rows).to(self.device)

    def pack(self, x: Tensor) -> Tensor:
        return self.padded.pack(x).index_select(0, self._padded_rows)

    def unpack(self, stream: Tensor, shape: tuple[int, ...]) -> Tensor:
        zeros = stream.new_zeros(self.padded.rows, stream.shape[1])
        return self.padded.unpack(zeros.index_copy_(0, self._padded_rows, stream), shape)
