"""The result of `inspect`."""

import numpy as np

from acjax.mdp.assumptions import describe_structure, evaluate_assumptions
from acjax.mdp.model import MDP
from acjax.results.base import Metadata, Result, VariablesLike
from acjax.results.summary import JsonObject, Summary, format_cell


class Inspection(Result[MDP]):
    """The exact quantities of an MDP under one policy. Each variable is also an attribute."""

    kind = "inspect"
    panels = ("visits", "mixing")

    def __init__(self, mdp: MDP, settings: Metadata, provenance: Metadata, variables: VariablesLike) -> None:
        # Adding 0 turns -0.0 into 0.0, and changes no other value or dtype.
        normalized = {name: (axes, np.asarray(values) + 0) for name, (axes, values) in variables.items()}
        super().__init__(mdp, settings, provenance, normalized)

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in vars(self).get("variables", ()):
            raise AttributeError(name)
        return self.variables[name][1][()]

    @property
    def assumptions(self) -> dict[str, bool]:
        """Which of Wang and Sirignano's assumptions on the MDP hold."""
        return evaluate_assumptions(self.mdp)

    def views(self) -> tuple[str, ...]:
        return ("visits", *(("mixing",) if "mixing" in self.variables else ()))

    def _get_details(self) -> JsonObject:
        names = {"state_names": self.mdp.state_names, "action_names": self.mdp.action_names}
        return super()._get_details() | names | self.get_group("") | {"assumptions": self.assumptions}

    def summary(self) -> Summary:
        mdp, arrays = self.mdp, self.get_group("")
        columns = {"state": np.repeat(mdp.state_names, mdp.actions), "action": np.tile(mdp.action_names, mdp.states)}
        titles = {"policy": "policy", "q": "Q", "advantage": "advantage", "stationary": "stationary"}
        titles |= {"visitation": "visitation", "gradient": "gradient", "poisson": "Poisson u of r"}
        titles |= {"optimal_q": "Q*", "optimal_policy": "optimal"}
        columns |= {title: arrays[name].ravel() for name, title in titles.items() if name in arrays}
        templates = {
            "J = {}, J* = {}, and their performance difference is {}.": "objective optimum performance_difference",
            "|grad J| = {}; its Lojasiewicz bounds are {} (5.9) and {} (5.10).": "gradient_norm bound_5_9 bound_5_10",
            "Doeblin: n0 = {}, minimum entry {}, beta = {}.": "doeblin_n0 doeblin_beta_min doeblin_beta",
            "From 0, Q stays between {} and {}; by t = 1, theta moves at most {}.": "q_low q_high theta_move",
            "Critic error x log^2 t tends to {}.": "critic_constant",
            "Gap x log t tends to {}.": "gap_constant",
        }
        remarks = [
            template.format(*(format_cell(arrays[name][()]) for name in names.split()))
            for template, names in templates.items()
            if names.split()[0] in arrays
        ]
        remarks += [f"{'Holds' if holds else 'Fails'}: {name}" for name, holds in self.assumptions.items()]
        policy = "the uniform policy" if self.settings["policy"] is None else "the specified policy"
        return Summary([f"{mdp}, under {policy}"], columns, remarks + describe_structure(mdp))
