"""The distance of chains from the limit ODE, refined until it is accurate to 0.1%."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from acjax.engine.backends.cpu_scan import CpuScan
from acjax.engine.chain.distance import SCALED_L2
from acjax.engine.chain.recorders import ErrorRecord
from acjax.engine.host.chunks import Batch, RecordValues
from acjax.engine.host.executor import Executor
from acjax.engine.host.windows import CurvatureBounds, WindowPlan, can_square, compute_table_norms, get_ode_tolerance
from acjax.ir.problem import Problem
from acjax.limit.ode import OdeSolution


@dataclasses.dataclass
class OdeSolutionCache:
    """The solutions of one ODE. Each tolerance is solved when it is first needed."""

    problem: Problem
    horizon: float
    norm: str
    bounds: dict[float, CurvatureBounds] = dataclasses.field(default_factory=dict)  # by tolerance

    def get_bounds(self, n: float = 1.0, level: int = 0) -> CurvatureBounds:
        """Return the solution against which chains at `n` are measured, with its curvature."""
        tolerance = get_ode_tolerance(n, level)
        if tolerance not in self.bounds:
            self.bounds[tolerance] = CurvatureBounds(OdeSolution(self.problem, self.horizon, tolerance), self.norm)
        return self.bounds[tolerance]

    @functools.cached_property
    def scaled_norm(self) -> str:
        """`norm`, or SCALED_L2 if l2 must avoid squares. The noise scales with the tables or with the rewards."""
        magnitudes = compute_table_norms(self.problem.spec, self.get_bounds().solution.max_magnitudes, "max")
        is_in_range = can_square(np.append(magnitudes, np.abs(self.problem.model.reward).max()))
        return SCALED_L2 if self.norm == "l2" and not is_in_range else self.norm


def measure_errors(
    executor: Executor, solutions: OdeSolutionCache, batches: Sequence[Batch], level: int = 0
) -> list[RecordValues]:
    """Run `batches`, and then again with shorter windows those chains whose errors are too small for them."""
    silent_executor, plans = dataclasses.replace(executor, report_progress=lambda _: None), []
    for batch in batches:
        bounds = solutions.get_bounds(batch.n, level)
        bounds.solution.check_chain_schedules(batch.n)
        plans.append(WindowPlan(bounds, solutions.scaled_norm, batch.n, batch.record_steps, level))
    planned = [batch._replace(windows=plan) for batch, plan in zip(batches, plans, strict=True)]
    if isinstance(executor.engine.backend, CpuScan) and executor.engine.backend.skips_norms:
        coarse_pass = silent_executor.run_batches([batch._replace(is_coarse=True) for batch in planned])
        planned = [batch._replace(coarse_values=values) for batch, values in zip(planned, coarse_pass, strict=True)]
    values = executor.run_batches(planned)
    masks = [~plan.find_accurate_chains(ErrorRecord.from_values(values[i])) for i, plan in enumerate(plans)]
    if indices := [i for i, mask in enumerate(masks) if batches[i].record_steps[-1] and mask.any()]:
        retries = [batches[i]._replace(chain_indices=batches[i].chain_indices[masks[i]]) for i in indices]
        for i, refined in zip(indices, measure_errors(silent_executor, solutions, retries, level + 1), strict=True):
            values[i][masks[i]] = refined
    return values
