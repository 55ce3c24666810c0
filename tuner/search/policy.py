"""Every number of the search, with its reason. `bench.search.ablation` switches the rules off in turn."""

from typing import NamedTuple

# Budgets
USUAL_SECONDS, USUAL_TRIALS = 2.0, 300  # what the numbers below suit; a larger budget raises the effort
MOST_EFFORT = 10.0
MOST_BUDGETS = 2  # a slow host may overrun for what PyTorch would time, but the wait must stay bounded
LEAST_BRIEF_S = 0.005  # less is no time for a trial, so the search ends with its baseline
NEAR_FLOOR = (0.95, 1.03)  # nothing is left to gain; a time further below shows that the floor does not hold
FRUITLESS_DRAWS = 500  # in a row, after which a sampler has nothing new that builds
WAIT_S = 0.25  # for a compile, before the budget is looked at again
LEAST_WAIT_S = 1e-4  # a wait of nothing would spin, and never move a replay's clock
LAST_COMPILE_S = 0.25  # before the end; a later move would only hold up the next search's compiles
LAST_RUNS = 3  # of what has compiled by the end, out of the final rounds' time
POLL_EVERY = 3  # trials, as asking which compiles have ended costs a tenth of one

# The final rounds
FINALISTS, FINALIST_MARGIN = 5, 1.10  # a quick timing can be off by this much
COLD_RIVAL, COLD_LOSS = 1.06, 1.12  # of the time; some engines lose microseconds once L2 has been emptied
FINAL_RUNS = 10  # what one finalist takes at the least, which limits their number on a long problem
FINALS_TRIALS, MOST_FOR_FINALS = 17.5, 0.4  # held back for them: trials' worth, and at most this share
COST_SAMPLES = 9  # the latest trials, whose median is a trial's cost
LATE_FAILURES = 5  # of the same engines, after which their other candidates are taken to fail too

# What goes first
FIRST_ENTRIES = 10  # as many as PyTorch times, so that the winner is never slower than its choice
COMPILES_FIRST = True  # listed compiles start even before those, as one can take most of a budget
PROBES = 4  # compiles of an engine before it has a time: its configs differ tenfold, and rounds are few
SURE_SLOTS = 6  # of a provider while others fill the host; above PROBES, so that two formulations can open
OPENINGS_SHARE = 0.35  # of the budget; the rest is for tuning what has been opened
OPENING_TRIES = 12  # entries that may fail before a formulation is given up
OWED_RIVALS, FAR_ABOVE_FLOOR = 2, 3.0  # formulations worth an overrun, if the best is this far above theirs
EARLY_RIVALS = (
    2  # formulations whose compiles start before the first entries, as a short search waits for them
)
CONTENDER = 1.5  # of the best time; within it, a formulation's lists go before any moves

# Priors
NEIGHBOURS, REACH = 24, 2.0  # recorded ones that count, and the distance at which one counts 1/e as much
DOUBT = 0.3  # the weight, against the nearest's, of the guess that a formulation is as the others are
PREDICTED = 6  # configs of a stage at most, which bounds the cost of priors that mislead
LEAST_PREDICTED_GAIN = 0.003  # of the time, expected
PREDICTED_SHARE = 4  # their draws for each of an engine's list

# Compiling ahead of a search
AHEAD_RIVALS = 6  # formulations, about as many as a short search opens
PREPARED = 10  # candidates that wait for no compile and go first; more would only put off the sampler
BASELINE_WORTH = 1e3  # even the search of a problem that hardly matters waits for it


class Patience(NamedTuple):
    """Draws without a gain for a proposer level with the best, and the power by which a lag cuts them."""

    draws: float
    steepness: int


# Who draws next
GAIN = 0.995  # a smaller step is timing noise
LIST = Patience(48, 3)  # entries far down a list can be several times faster than its first
UNLISTED = Patience(6, 6)  # an engine that no heuristic names seldom wins
MOVES = Patience(120, 4)  # the right split or kernel shape makes up a wide gap, but less than a list's
COPIES = Patience(12, 12)  # a copy's default is close to its best
DESPERATE_DRAWS = 50  # for every engine, while nothing has been timed
SCREENS_PER_DRAW = 12  # take about as long as a trial

# Engines that no heuristic names
LONGEST_RISK_S = 0.1  # that one run may take
SLOWEST_WITH_TENSOR_CORES, SLOWEST_WITHOUT = 30, 1000  # the worst seen, in runs of the best candidate
DEEP_EFFORT = 1.5  # below it, a matmul's are not compiled: they take longer than a usual search
UNLISTED_RUNS = 2  # of each, where any config that works will do

# Moves
CENTRES = 3  # an engine's best configs, as the very best may be a dead end
STEPS = (1, 2, 3, 4, 6, 9, 14)  # along the ladder of an amount, near ones first
SMALL_ENGINE = 64  # configs, which are cheaper to list than to draw
FRESH_DRAWS, FOLLOW_HEURISTICS = 600, 0.8  # few uniform draws build, so most values come from the lists
