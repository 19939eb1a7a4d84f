import math
from itertools import chain, pairwise
from statistics import median

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from benchfleet.stats.groups import Groups


@given(st.lists(st.lists(st.integers(-1000, 1000), min_size=1, max_size=9), min_size=1, max_size=12))
@example([list(range(90, 0, -1)), [2, 1]])  # Long runs are sorted in another way.
def test_all_runs_at_once_give_what_each_gives_alone(each):
    runs, values = Groups.sized([len(own) for own in each]), np.array(list(chain(*each)), float)
    assert runs.sorted(values).tolist() == list(chain(*map(sorted, each)))
    assert runs.sums(values).tolist() == list(map(sum, each))
    assert runs.sums(values > 0).tolist() == [sum(value > 0 for value in own) for own in each]
    moves = [[abs(later - value) for value, later in pairwise(own)] or [math.inf] for own in each]
    assert runs.median_moves(values).tolist() == list(map(median, moves))
