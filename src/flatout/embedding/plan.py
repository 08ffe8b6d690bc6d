"""The layouts of the two int32 tensors in which a call's look-ups are sorted.

The plan holds a header; `FIELDS` arrays with an entry for each look-up; the chunks; the groups;
and, for mean pooling, the size of each bag. The tally holds a header and each group's running
count. It must start as zeros, and is left as zeros, so that calls on one stream can share it.
"""

from torch import Tensor

# The first word of both headers is not zero after a bad id or offset.
FAULTY = 0
# The tally counts the programs that have finished; the plan, the chunks in use.
FINISHED = CHUNK_COUNT = 3
HEADER = 8

# Sorted: rows of the first and last cores, row of the output, and the bits of a float32 weight.
FIRST, LAST, TARGET, SCALE = 0, 1, 2, 3
# In the caller's order: the first three of those again, the group, and the rank within it.
UNSORTED, GROUP, RANK = 4, 7, 8
FIELDS = 9

CHUNK_WORDS = 3  # Its group, its first slot and its length.
GROUP_WORDS = 3  # Its size, its first slot and its first chunk.
COUNT_WORDS = 8  # Counts are spaced out, so that their atomics do not contend.


def words(lookups: int, chunks: int, groups: int, counted_bags: int) -> int:
    return HEADER + FIELDS * lookups + CHUNK_WORDS * chunks + GROUP_WORDS * groups + counted_bags


def tally_words(groups: int) -> int:
    return HEADER + COUNT_WORDS * groups


def is_faulty(header: Tensor) -> Tensor:
    """Whether the batch had a bad id or offset."""
    return header[FAULTY] != 0


def field(plan: Tensor, lookups: int, index: int) -> Tensor:
    return plan.narrow(0, HEADER + index * lookups, lookups)


def chunk_groups(plan: Tensor, lookups: int, chunks: int) -> Tensor:
    return plan.narrow(0, HEADER + FIELDS * lookups, CHUNK_WORDS * chunks)[::CHUNK_WORDS]
