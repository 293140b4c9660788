"""After an edit to a user's function, neither compiled code nor stored chains are reused."""

import copy
import functools
import inspect
import pickle
import random
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import TESTS_DIRECTORY, assert_close, spawn_process, wait_for_process
from jax import lax
from scipy.interpolate import interp1d

import acjax
from acjax.algorithms.registry import ALGORITHMS
from acjax.algorithms.schedules import CallableSchedule
from acjax.code_hash import hash_jaxpr
from acjax.experiments.context import ExperimentContext
from acjax.experiments.provenance import get_provenance
from acjax.results.serialization import compare_descriptions

SINGLE_STATE = acjax.MDP([[[1.0]]], [3.0], discount=0.0)  # deterministic: Q' = rate (3 - Q)


def build_algorithm(get_bonus):
    updates = {"q": lambda p, s: ((s.x, s.a), s.reward + get_bonus(p.time) - p.q[s.x, s.a])}
    stream = acjax.Stream(lambda p, x: jnp.ones(p.actions) / p.actions, updates)
    return acjax.Algorithm({"q": acjax.Table()}, [stream], {"time": lambda t: t})


def get_description(algorithm, mdp=SINGLE_STATE):
    return ExperimentContext(mdp, algorithm, 1.0).description


def build_nested_constant(value):
    return jax.jit(lambda t: jnp.interp(t, np.array([0.0, 1.0]), np.array([value, value])))


def build_branch_constant(value):
    return lambda t: lax.cond(t > 0.5, lambda: jnp.cumsum(np.full(2000, value))[-1], lambda: t)


def build_prng_key(value):
    key = jax.random.key(int(value))
    return lambda t: jax.random.uniform(key)


def build_jvp_rule(value):
    identity = jax.custom_jvp(lambda t: t)
    identity.defjvps(lambda tangent, *_: value * tangent)
    return identity


def build_vjp_rule(value):
    identity = jax.custom_vjp(lambda t: t)
    identity.defvjp(lambda t: (t, None), lambda _, cotangent: (value * cotangent,))
    return identity


def build_callback(value):
    return lambda t: jax.pure_callback(lambda t: np.float32(value), jax.ShapeDtypeStruct((), np.float32), t)


def build_last_digit(value):
    return lambda t: t * (1 + value * 2.0**-52)


TRACED_BUILDERS = [
    build_nested_constant,
    build_branch_constant,
    build_prng_key,
    build_jvp_rule,
    build_vjp_rule,
    build_callback,
    build_last_digit,
]


def build_closure_window(value):
    windows = [(0.3001, 0.3002, value)]
    return lambda t: next((rate for low, high, rate in windows if low < t < high), 1.0)


class WindowSchedule:
    def __init__(self, rate):
        self.rate, self.call_count = rate, 0

    def __call__(self, t):
        self.call_count += 1
        return self.rate if 0.3001 < t < 0.3002 else 1.0


def build_interpolator(value):
    return interp1d([0, 0.3001, 0.30015, 0.3002, 1], [1, 1, value, 1, 1])


def build_partial(value):
    return functools.partial(lambda rate, t: rate if 0.3001 < t < 0.3002 else 1.0, value)


UNTRACED_BUILDERS = [build_closure_window, WindowSchedule, build_interpolator, build_partial]


@pytest.mark.parametrize("build", TRACED_BUILDERS)
def test_hash_depends_on_every_constant_and_not_on_object_identity(build):
    first, repeated, edited = (hash_jaxpr(build(value), np.float64(0)) for value in (1.0, 1.0, 2.0))
    assert first == repeated != edited


@pytest.mark.parametrize("build", UNTRACED_BUILDERS)
def test_edit_to_an_untraceable_schedule_between_sample_times_is_detected(build):
    function = build(5.0)
    first, repeated, edited = (get_description(acjax.Sarsa(rate)) for rate in (function, function, build(6.0)))
    assert first["alpha"]["fingerprint"] == edited["alpha"]["fingerprint"]
    assert compare_descriptions(first, repeated) is None
    assert compare_descriptions(first, edited).is_certain


def list_hashes():
    hashes = [CallableSchedule(build(1.0)).hash_code() for build in TRACED_BUILDERS + UNTRACED_BUILDERS]
    return [*hashes, get_description(build_algorithm(build_nested_constant(1.0)))["code_hash"]["digest"]]


@pytest.mark.slow
def test_hashes_are_equal_in_another_process():
    program = (
        "-c",
        f"import sys; sys.path[:0] = [{str(TESTS_DIRECTORY)!r}]; from {__name__} import *; print(*list_hashes())",
    )
    _, output, errors = wait_for_process(spawn_process(program=program, PYTHONHASHSEED="1"))
    assert output.split() == list_hashes(), errors


def test_edited_constant_in_a_jitted_helper_is_recompiled():
    helpers = [None]
    algorithm = build_algorithm(lambda t: helpers[0](t))
    for bonus in (0.0, 3.0):
        helpers[0] = build_nested_constant(bonus)
        assert_close(acjax.drift(SINGLE_STATE, algorithm)["q"], 3 + bonus)


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        pytest.param(jax.checkpoint, marks=pytest.mark.slow),  # clears the compilations of other tests
        lambda helper: lambda t: lax.cond(t > 0, helper, helper, t),
        lambda helper: lambda t: lax.map(helper, t[None])[0],
    ],
)
def test_changed_variable_is_detected_despite_the_trace_cache_of_jax(wrap):
    gain = 1.0
    function = wrap(lambda t: gain * t)
    first = hash_jaxpr(function, np.float64(0))
    gain = 2.0
    assert hash_jaxpr(function, np.float64(0)) != first


@pytest.mark.slow
def test_resume_and_rerun_reject_an_edit_that_acts_late(tmp_path):
    original, edited = (build_algorithm(lambda t, gain=gain: jnp.where(t > 0.5, gain, 0)) for gain in (0.0, 1.0))
    run = functools.partial(acjax.sweep, SINGLE_STATE, n=8, chains=2, out=tmp_path / "run.nc", mix=True)
    result = run(original)
    assert run(original).dataset.equals(result.dataset)
    with pytest.raises(ValueError, match="the code of Algorithm"):
        run(edited)
    with pytest.raises(ValueError, match="the code of Algorithm"):
        acjax.rerun(result, edited)


def test_hash_from_other_versions_is_an_uncertain_difference_and_a_missing_hash_is_none():
    new = get_description(acjax.Sarsa(lambda t: 1 + t))
    stored = copy.deepcopy(new)
    stored["alpha"]["code_hash"]["environment"] = "jax 0.1"
    assert compare_descriptions(stored, new) is None
    stored["alpha"]["code_hash"]["digest"] = "0"
    assert not compare_descriptions(stored, new).is_certain
    assert compare_descriptions(stored | {"q0": 1.0}, new) == ("q0 is 1.0 there and None here", True)
    del stored["alpha"]["code_hash"]
    assert compare_descriptions(stored, new) is None


def list_fingerprints():
    mdp, algorithm = acjax.forest(), build_algorithm(jnp.sin)
    built_in = get_description(acjax.RegularizedActorCritic(None, lambda row, x: row @ row, lambda t: 1 + t), mdp)
    return [
        item["fingerprint"] for item in (get_description(algorithm, mdp), built_in["regularizer"], built_in["alpha"])
    ]


def test_fingerprints_are_those_of_version_0_1_2():
    assert list_fingerprints() == ["113612cf24c43a91", "1f56dc345b5c11c9", "e40f936cdc3b4306"]


def test_numpy_streams_behind_the_fingerprints_are_unchanged():
    """If a NumPy release changes these, stored fingerprints stop matching: acjax then needs to vendor them."""
    assert_close(
        np.random.default_rng(0).standard_normal(3),
        [0.1257302210933933, -0.1321048632913019, 0.6404226504432821],
        1e-15,
    )
    assert_close(
        np.random.default_rng(0).dirichlet(np.ones(3)),
        [0.39546198954297845, 0.5930180594914135, 0.011519950965607977],
        1e-15,
    )
    assert get_provenance()["versions"]["numpy"] == np.__version__


@pytest.mark.parametrize(
    "modify",
    [
        lambda a: a.tables.update(q=a.tables["q"]._replace(rate=12)),
        lambda a: a.inputs.update(temperature=0.1),
        lambda a: a.streams[0].updates.update(q=acjax.QLearning.update),
        lambda a: a.streams.append(a.streams.pop()._replace(restart=True)),
        lambda a: a.arguments.update(q0=1.0),
        lambda a: setattr(a, "policy", acjax.QLearning.learned),
        lambda a: setattr(a, "regularizer", acjax.Entropy()),
    ],
)
def test_modified_built_in_algorithm_is_described_as_user_defined(modify):
    algorithm = acjax.Sarsa()
    modify(algorithm)
    assert get_description(algorithm)["own"] == "modified Sarsa"


@pytest.mark.parametrize("base", ALGORITHMS.values())
def test_copy_of_a_built_in_algorithm_is_not_customized(base):
    algorithm = base(alpha=2.5)
    assert not copy.deepcopy(algorithm).is_customized()
    assert not pickle.loads(pickle.dumps(algorithm)).is_customized()


@pytest.mark.parametrize("base", ALGORITHMS.values())
def test_arguments_are_recorded_in_signature_order(base):
    arguments = base(alpha="2.5").arguments
    assert list(arguments) == list(inspect.signature(base).parameters)
    assert arguments["alpha"] == acjax.PowerLaw(2.5, 0.0)


@pytest.mark.parametrize(("args", "kwargs"), [((), {"rate": 1}), ((1,), {"alpha": 1}), ((1, 1, 1, 1), {})])
def test_invalid_constructor_call_raises_type_error(args, kwargs):
    with pytest.raises(TypeError, match="argument"):
        acjax.Sarsa(*args, **kwargs)


@pytest.mark.parametrize("base", ALGORITHMS.values())
def test_empty_subclass_is_described_as_its_base(base):
    assert get_description(type("Empty", (base,), {})(alpha=2)) == get_description(base(alpha=2))


class FastSarsa(acjax.Sarsa):
    def __init__(self, alpha=2.0):
        super().__init__(alpha)


class OverriddenSarsa(acjax.Sarsa):
    update = staticmethod(acjax.QLearning.update)


class PresetSarsa(acjax.Sarsa):
    def __init__(self, **attributes):
        vars(self).update(attributes)
        super().__init__()


class ColdMixin(acjax.Algorithm):
    def __init__(self, tables, streams, inputs, **options):
        super().__init__(tables, streams, {"temperature": 0.1}, **options)


class ColdSarsa(acjax.Sarsa, ColdMixin):
    pass


def test_subclass_is_customized_only_if_it_changes_the_algorithm():
    assert not FastSarsa().is_customized()
    assert not PresetSarsa(comment="unused").is_customized()
    assert PresetSarsa(update=acjax.QLearning.update).is_customized()
    assert PresetSarsa(regularizer=acjax.Entropy()).is_customized()
    assert OverriddenSarsa().is_customized()
    assert ColdSarsa().is_customized()


def test_subclass_stored_by_version_0_1_2_reruns_and_resumes(tmp_path):
    path = shutil.copy(TESTS_DIRECTORY / "stored" / "sweep_of_subclass.nc", tmp_path)
    stored = acjax.load_result(path)
    resume = functools.partial(acjax.sweep, stored.mdp, n=8, chains=3, out=path, mix=True)
    for run in (functools.partial(acjax.rerun, path), resume):
        with pytest.raises(ValueError, match="fingerprint is"):
            run(FastSarsa(3.0))
    assert acjax.rerun(path, FastSarsa())
    resumed = resume(FastSarsa())
    assert (resumed.sup_error[:, :2] == stored.sup_error).all()
    assert acjax.rerun(resumed)


def test_edited_regularizer_changes_the_code_hash():
    """Both edits are too small to change the fingerprint."""
    gain = 1.0
    regularizer = acjax.OwnRegularizer(lambda row, x: gain * (row @ row))
    algorithm, mdp = acjax.LinearTD(regularizer=regularizer), acjax.forest()
    first = get_description(algorithm, mdp)
    gain += 1e-12
    second = get_description(algorithm, mdp)
    regularizer.temperature += 1e-12
    assert compare_descriptions(first, second).is_certain
    assert compare_descriptions(second, get_description(algorithm, mdp)).is_certain


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda t: GENERATOR.random(),
        lambda t: float(GENERATOR.random() < 1e-9),  # equal in every trace
        lambda t: float(np.random.random() < 1e-9),  # noqa: NPY002
        lambda t: float(random.random() < 1e-9),
        lambda t: np.random.default_rng().random(),
        lambda t: time.perf_counter(),
        jax.jit(lambda t: GENERATOR.random()),
    ],
)
def test_impure_function_is_rejected(draw):
    for build in (build_algorithm, acjax.Sarsa):
        with pytest.raises(ValueError, match="not deterministic"):
            get_description(build(draw))


def test_randomness_in_a_callback_is_rejected():
    def draw(t):
        return jax.pure_callback(lambda: np.float32(GENERATOR.random()), jax.ShapeDtypeStruct((), np.float32))

    for algorithm in (build_algorithm(draw), acjax.Sarsa(lambda t: float(t) + GENERATOR.random())):
        with pytest.raises(ValueError, match="not deterministic"):
            get_description(algorithm)


def test_seeded_draw_inside_a_function_is_a_constant():
    algorithm = build_algorithm(lambda t: np.random.default_rng(1).random())
    assert_close(acjax.drift(SINGLE_STATE, algorithm)["q"], 3 + np.random.default_rng(1).random())
