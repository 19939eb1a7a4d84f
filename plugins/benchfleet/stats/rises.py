"""Where the share of trials that go wrong rose, in a history of such shares."""

import math
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.special import bdtr, gammaln
from scipy.stats import hypergeom

from benchfleet.stats.histories import History
from benchfleet.stats.runs import Floats, Ints
from benchfleet.stats.spikes import LASTING_NIGHTS

# Shared between the nights on which the rise could have begun.
FALSE_RISE_CHANCE = 0.003
# The same for a rise that is too unsure to report, but that a gate must not pass.
DOUBT_CHANCE = 0.3
# A rise has gone when chance would give so few bad trials since no more often than this.
GONE_CHANCE = 0.01
# The same for a lull between bad trials. A long history has many lulls by chance.
LULL_CHANCE = 1e-5
# A gate doesn't pass a rise of more percentage points than this, even where it could be chance.
LEAST_DOUBTFUL_RISE_PCT = 5.0


def standing_rises(history: History, chance: float = FALSE_RISE_CHANCE) -> list[int]:
    """The first night of the level before, then that of each rise that has not gone again."""
    bad, counts = np.rint(history.levels * history.counts).astype(np.int64), history.counts
    kept, gone_nights, rise = np.arange(len(bad)), [0], _likeliest_rise(bad, counts, chance)
    # The nights of a rise that has gone would otherwise hide the next one.
    while rise is not None:
        before, after = kept[:rise], kept[rise:]
        if (gone := _gone_from(bad[after], counts[after], bad[before].sum() / counts[before].sum())) is None:
            nights = kept[_rises(bad[kept], counts[kept], chance)].tolist()
            return [max(night for night in gone_nights if night < nights[0]), *nights]
        kept = np.concatenate((before, after[gone:]))
        gone_nights.append(int(after[gone]))
        rise = _likeliest_rise(bad[kept], counts[kept], chance)
    return [0]


def fisher_p_value(bad: int, count: int, other_bad: int, other_count: int) -> float:
    """Fisher's one-sided p: how often chance alone would put so many of the bad trials on the first side."""
    return float(hypergeom.sf(bad - 1, count + other_count, bad + other_bad, count))


def _rises(bad: Ints, counts: Ints, chance: float) -> list[int]:
    if (night := _likeliest_rise(bad, counts, chance)) is None:
        return []
    later = [night + rise for rise in _rises(bad[night:], counts[night:], chance)]
    return [*_rises(bad[:night], counts[:night], chance), night, *later]


def _likeliest_rise(bad: Ints, counts: Ints, chance: float) -> int | None:
    later_bad, later = _sums_from(bad), _sums_from(counts)
    all_bad, total = later_bad.item(0), later.item(0)
    is_rise = (bad > 0) & (later_bad * total > all_bad * later)
    if not len(nights := LASTING_NIGHTS + is_rise[LASTING_NIGHTS:].nonzero()[0]):
        return None
    # The chance of exactly this split is far quicker to find than that of one at least as uneven.
    logs, since, bad_since = _log_factorials(total.bit_length()), later[nights], later_bad[nights]
    log_ways = _log_choose(logs, since, bad_since) + _log_choose(logs, total - since, all_bad - bad_since)
    likeliest = log_ways.argmin()
    night, allowed = nights.item(likeliest), chance / len(bad)
    if math.exp(log_ways[likeliest] - _log_choose(logs, total, all_bad)) > allowed:
        return None
    p = fisher_p_value(later_bad[night], later[night], all_bad - later_bad[night], total - later[night])
    return night if p <= allowed else None


def _gone_from(bad: Ints, counts: Ints, usual_share: float) -> int | None:
    """Among nights that start with a rise, the first from which the share is back near the usual one."""
    earlier_bad, earlier = np.cumsum(bad), np.cumsum(counts)
    for last, following in pairwise(np.flatnonzero(bad).tolist()):
        lull = earlier[following - 1] - earlier[last]
        if (1 - earlier_bad[last] / (earlier[last] + 1)) ** lull < LULL_CHANCE:
            return int(last) + 1
    later_bad, later = _sums_from(bad)[1:], _sums_from(counts)[1:]
    risen_shares = earlier_bad[:-1] / earlier[:-1]
    is_back = later_bad / later <= usual_share + (risen_shares - usual_share) / 10
    nights = np.flatnonzero(is_back & (bdtr(later_bad, later, risen_shares) < GONE_CHANCE))
    return 1 + int(nights[(later_bad[nights] / later[nights]).argmin()]) if len(nights) else None


def _sums_from(values: Ints) -> Ints:
    return np.add.accumulate(values[::-1])[::-1]


@cache
def _log_factorials(bits: int) -> Floats:
    return np.asarray(gammaln(np.arange(2**bits) + 1))


def _log_choose(log_factorials: Floats, count: Ints | int, chosen: Ints | int) -> Floats:
    return log_factorials[count] - log_factorials[chosen] - log_factorials[count - chosen]
