from files.packs.qwen3_5.qwen3_5.snapshots import Snapshots


def kept(snapshots):
    return [prefix for prefix in range(200) if prefix in snapshots]


def test_the_least_recently_used_gives_its_slot():
    snapshots = Snapshots([7, 8])
    first, second = snapshots.add(1), snapshots.add(2)
    assert snapshots.restore(1) == first
    assert snapshots.add(3) == second
    assert snapshots.add(3) is None
    assert kept(snapshots) == [1, 3]


def test_a_long_prompt_takes_a_quarter_of_a_full_pool():
    snapshots = Snapshots(range(8))
    for prefix in range(8):
        snapshots.add(prefix)
    for prefix in range(100, 200):
        snapshots.add(prefix, passing=True)
    assert kept(snapshots) == [2, 3, 4, 5, 6, 7, 198, 199]


def test_one_that_was_restored_is_not_withdrawn():
    snapshots = Snapshots(range(2))
    snapshots.add(1)
    slot = snapshots.add(2)
    snapshots.restore(1)
    snapshots.withdraw(1)
    snapshots.withdraw(2)
    assert snapshots.add(3) == slot
    assert kept(snapshots) == [1, 3]
