"""Chooses which nodes, or which GPUs of a node, are tested against each other."""

# Three partners tell a slow node from its partners, however many nodes there are.
NODE_ROUNDS = 3
# A node's GPUs are often wired unequally, so each must meet all of the others, up to 16 GPUs.
GPU_ROUNDS = 15


def rounds(members: int, limit: int) -> list[list[tuple[int, int]]]:
    """The first `limit` rounds of a round-robin among the members 0 to `members` - 1.

    The pairs of a round share no member, so they run at the same time. No pair comes twice.
    With an odd number of members, one sits out each round.
    """
    if members < 2:
        return []
    last = members - 1 + members % 2  # it stays in place while the others rotate
    schedule = []
    for turn in range(min(last, limit)):
        pairs = [(turn, last)]
        pairs += [((turn + step) % last, (turn - step) % last) for step in range(1, last // 2 + 1)]
        schedule.append([(min(pair), max(pair)) for pair in pairs if members not in pair])
    return schedule
