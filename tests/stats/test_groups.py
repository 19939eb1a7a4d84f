import math
from itertools import chain, pairwise
from statistics import median

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from benchfleet.stats.groups import Groups


@given(st.lists(st.lists(st.integers(-1000, 1000), min_size=1, max_size=9), min_size=1, max_size=12))
@example([list(range(90, 0, -1)), [2, 1]])  # Large groups are sorted in another way.
def test_all_groups_at_once_give_what_each_gives_alone(each):
    groups, values = Groups.sized([len(group) for group in each]), np.array(list(chain(*each)), float)
    assert groups.sorted(values).tolist() == list(chain(*map(sorted, each)))
    assert groups.sums(values).tolist() == list(map(sum, each))
    assert groups.sums(values > 0).tolist() == [sum(value > 0 for value in group) for group in each]
    moves = [[abs(later - value) for value, later in pairwise(group)] or [math.inf] for group in each]
    assert groups.median_moves(values).tolist() == list(map(median, moves))
