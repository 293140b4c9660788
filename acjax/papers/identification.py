"""Whether a paper's closed forms apply to an algorithm. Functions and structure decide, never the class."""

from acjax.algorithms import online, regularized
from acjax.algorithms.interface import CacheFunction, get_q_row
from acjax.ir.spec import AlgorithmSpec, StreamSpec, UpdateSpec

_ONLINE_STREAMS = (
    StreamSpec(online.compute_exploration_policy, (UpdateSpec(0, online.compute_critic_update),), False),
    StreamSpec(online.get_actor_policy, (UpdateSpec(1, online.compute_actor_update),), True),
)
_SOFT_ACTOR_UPDATE = UpdateSpec(1, regularized.compute_soft_actor_update)
_TD_STREAM = StreamSpec(online.get_actor_policy, (UpdateSpec(0, regularized.compute_soft_td_update),), False)
_REGULARIZED_STREAMS = (  # for sampling="restart" and "stationary"
    (_TD_STREAM, StreamSpec(online.get_actor_policy, (_SOFT_ACTOR_UPDATE,), True)),
    (_TD_STREAM._replace(updates=(*_TD_STREAM.updates, _SOFT_ACTOR_UPDATE)),),
)


def is_online_actor_critic(spec: AlgorithmSpec) -> bool:
    """Return whether `spec` is that of an `OnlineActorCritic`, with any initial values and schedules."""
    return (
        _get_caches(spec) == [("q", None), ("theta", online.compute_policy_cache)]
        and all(table.shape == (spec.state_count, spec.action_count) for table in spec.tables)
        and (spec.streams, spec.policy, spec.critic) == (_ONLINE_STREAMS, online.get_actor_policy, get_q_row)
        and spec.timed_input_names == ("exploration",)
        and not (spec.is_bounded or spec.get_variables("input"))
    )


def is_regularized_algorithm(spec: AlgorithmSpec) -> bool:
    """Return whether `spec` is that of a `RegularizedActorCritic`, with either sampling, or of a `LinearTD`."""
    inputs = spec.input_tree.unflatten(spec.get_variables("input"))
    if (spec.policy, spec.critic) != (online.get_actor_policy, regularized.compute_action_values):
        return False
    if spec.timed_input_names or spec.tables[0].is_bounded:
        return False
    if _get_caches(spec) == [("w", None)]:
        return spec.streams == (_TD_STREAM,) and inputs.keys() == {"f", "features", "omega", "penalty"}
    return (
        _get_caches(spec) == [("w", None), ("theta", regularized.compute_regularized_cache)]
        and spec.streams in _REGULARIZED_STREAMS
        and inputs.keys() == {"features", "omega"}
    )


def _get_caches(spec: AlgorithmSpec) -> list[tuple[str, CacheFunction | None]]:
    return [(table.name, table.cache) for table in spec.tables]
