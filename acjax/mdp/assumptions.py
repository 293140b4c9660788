"""The assumptions of the limit theorems on an MDP's class structure."""

import numpy as np

from acjax import checks
from acjax.mdp.model import MDP
from acjax.mdp.structure import Structure


class SeveralClassesError(ValueError):
    """More than one closed class is reachable, so the chain has no unique limit."""


def _format_states(mdp: MDP, states: np.ndarray | list[int]) -> str:
    return checks.format_list([mdp.state_names[x] for x in states])


def _explain_absorbing_rewards(mdp: MDP, absorbing: list[int]) -> str:
    """Return why `terminal=` would change the values, or "" if every reward in the `absorbing` states is 0."""
    rewarded = [x for x in absorbing if mdp.outcomes.reward[x].any()]
    if not rewarded:
        return ""
    return (
        f"The absorbing states {_format_states(mdp, rewarded)} have non-zero rewards, so terminal= would change the "
        "values, unless discount x the state's value is first added to the reward for entering it."
    )


def require_one_class(mdp: MDP, structure: Structure | None = None) -> None:
    """Raise unless one closed class can be reached: in `structure`, or under a policy with full support."""
    classes = (structure or mdp.structure).closed_classes
    if len(classes) == 1:
        return
    absorbing = [int(states[0]) for states in classes if len(states) == 1]
    if not absorbing:
        hint = "Pass an initial distribution that reaches only one of them, or add transitions between them."
    elif not (hint := _explain_absorbing_rewards(mdp, absorbing)):
        names = [mdp.state_names[x] for x in absorbing]
        text = checks.format_list(names if all(map(str.isdecimal, mdp.state_names)) else list(map(repr, names)), 100)
        hint = f"If episodes end in the absorbing states, pass terminal=[{text}] (--terminal)."
    class_names = checks.format_list([f"{{{_format_states(mdp, states)}}}" for states in classes])
    raise SeveralClassesError(
        f"The chain has {len(classes)} closed classes of states: {class_names}. Its stationary distribution and "
        f"limit depend on which it enters, so only simulate applies. {hint}"
    )


def describe_transient_states(mdp: MDP) -> str | None:
    """Return a warning that names the transient states of the critic's chain, or None if there are none."""
    classes, transient = mdp.structure.closed_classes, mdp.structure.transient
    if not transient.size:
        return None
    hint = ""
    if len(classes[0]) == 1 and not (hint := _explain_absorbing_rewards(mdp, classes[0].tolist())):
        hint = f"If episodes end in state {_format_states(mdp, classes[0])}, pass it in terminal=."
    return (
        f"States {_format_states(mdp, transient)} are transient: in the limit the critic never learns their values, "
        f"so Theorem 3.6 does not apply. {hint}"
    ).rstrip()


def describe_structure(mdp: MDP) -> list[str]:
    """Return the notes on transient states, closed classes and the period that accompany a result."""
    notes = [warning] if (warning := describe_transient_states(mdp)) else []
    if len(mdp.structure.closed_classes) > 1:
        notes.append("There are several closed classes, so the chains have no single limit ODE.")
    elif mdp.structure.period > 1:
        notes.append(f"The chain has period {mdp.structure.period}. The limit holds; no Doeblin constant exists.")
    return notes


def evaluate_assumptions(mdp: MDP) -> dict[str, bool]:
    """Return whether each of Wang and Sirignano's assumptions on the MDP holds."""
    rewards = mdp.outcomes.reward
    return {
        "rewards in [0, 1] (Assumption 3.1)": bool(rewards.min() >= 0 and rewards.max() <= 1),
        "irreducible (Assumption 3.2)": bool(mdp.model.recurrent.all()),
        "aperiodic (Assumption 3.2)": mdp.structure.period == 1,
        "every state can start (rate 3.6)": bool((mdp.initial > 0).all()),
        "no episode ends": not mdp.episodic,
    }
