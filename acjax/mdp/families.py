"""Built-in families of MDPs."""

from collections.abc import Callable

import numpy as np

from acjax import checks
from acjax.mdp.model import MDP
from acjax.mdp.outcomes import validate_size


def garnet(
    states: int = 5, actions: int = 3, branching: int | None = None, seed: int = 0, discount: float = 0.9
) -> MDP:
    """Return a random MDP: each pair has `branching` next states (at most 5 by default) and a reward in [0, 1).

    Action 0 can always move from x to (x + 1) % states, so the MDP is irreducible.
    """
    states, actions = checks.validate_integer("states", states), checks.validate_integer("actions", actions)
    branching = min(states, 5) if branching is None else checks.validate_integer("branching", branching)
    checks.validate_number("branching", branching, 1, states)
    validate_size(states, actions, branching)
    rng = np.random.default_rng(checks.validate_integer("seed", seed, 0))
    table = np.empty((states, actions, branching, 5))
    for x, a in np.ndindex(states, actions):
        next_states = rng.choice(states, branching, replace=False)
        if a == 0 and (x + 1) % states not in next_states:
            next_states[0] = (x + 1) % states
        table[x, a, :, :2] = x, a
        table[x, a, :, 2], table[x, a, :, 3] = next_states, rng.dirichlet(np.ones(branching))
    table[..., 4] = rng.random((states, actions, 1))
    return MDP.from_outcomes(table.reshape(-1, 5), discount)


def riverswim(states: int = 6, discount: float = 0.95) -> MDP:
    """Return RiverSwim: "left" always succeeds, with reward 0.05 in state 0; "right" may fail, with 1 in the last."""
    last = checks.validate_integer("states", states, 2) - 1
    validate_size(last + 1, 2, 3)
    rows = [(x, 0, max(x - 1, 0), 1.0, 0.05 * (x == 0)) for x in range(last + 1)]
    rows += [(0, 1, 0, 0.4, 0.0), (0, 1, 1, 0.6, 0.0), (last, 1, last - 1, 0.4, 1.0), (last, 1, last, 0.6, 1.0)]
    rows += [(x, 1, x + move, p, 0.0) for x in range(1, last) for move, p in ((-1, 0.05), (0, 0.6), (1, 0.35))]
    return MDP.from_outcomes(rows, discount, action_names=["left", "right"])


def forest(
    states: int = 3, fire: float = 0.1, wait_reward: float = 4.0, cut_reward: float = 2.0, discount: float = 0.9
) -> MDP:
    """Return the forest management MDP: wait and risk a fire, or cut. The state is the forest's age.

    The reward at the maximum age is `wait_reward` or `cut_reward`. Cutting earlier has reward 1, or 0 at age 0.
    """
    max_age, fire = checks.validate_integer("states", states, 2) - 1, checks.validate_number("fire", fire, 0, 1)
    wait_reward = checks.validate_number("wait_reward", wait_reward)
    cut_reward = checks.validate_number("cut_reward", cut_reward)
    validate_size(max_age + 1, 2, 2)
    rows = []
    for age in range(max_age + 1):
        wait, cut = (wait_reward, cut_reward) if age == max_age else (0.0, float(age > 0))
        rows += [(age, 0, 0, fire, wait), (age, 0, min(age + 1, max_age), 1 - fire, wait), (age, 1, 0, 1.0, cut)]
    return MDP.from_outcomes(rows, discount, action_names=["wait", "cut"])


def gridworld(rows: int = 4, columns: int = 4, slip: float = 0.1, discount: float = 0.95) -> MDP:
    """Return a grid whose bottom right cell is terminal, with reward 1 on entry. Episodes start in any other cell.

    With probability `slip` a move is perpendicular to the action. A move off the grid leaves the state unchanged.
    """
    rows, columns = checks.validate_integer("rows", rows), checks.validate_integer("columns", columns)
    slip = checks.validate_number("slip", slip, 0, 1)
    goal = checks.validate_integer("rows x columns", rows * columns, 2) - 1
    validate_size(goal + 1, 4, 3)
    moves = [(-1, 0), (0, 1), (1, 0), (0, -1)]
    outcomes = []
    for x, a in np.ndindex(goal, 4):
        for turn, p in ((0, 1 - slip), (1, slip / 2), (-1, slip / 2)):
            down, right = moves[(a + turn) % 4]
            row, column = min(max(x // columns + down, 0), rows - 1), min(max(x % columns + right, 0), columns - 1)
            outcomes.append((x, a, row * columns + column, p, float(row * columns + column == goal)))
    return MDP.from_outcomes(outcomes, discount, terminal=[goal], action_names=["up", "right", "down", "left"])


FAMILIES: dict[str, Callable[..., MDP]] = {family.__name__: family for family in (garnet, riverswim, forest, gridworld)}
