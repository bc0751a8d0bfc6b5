"""The check suite passes right estimators, ours and users', and catches each kind of fault."""

import random

import numpy as np
import pytest
from click.testing import CliRunner

import opegym
from opegym.benchmarks.checks.suite import check, findings
from opegym.cli import main
from opegym.core.estimands import CVaR
from opegym.estimators.registry import ALIASES, Estimator, built_ins

ON_EPISODES = {"unequal lengths", "long horizons", "cut logs"}


def having(status, estimator, **params):
    return {found.name for found in findings(estimator, **params) if found.status == status}


def padded(problem, values, fill):
    table = np.full((problem.log.n_episodes, problem.log.lengths.max()), float(fill))
    table[np.arange(table.shape[1]) < problem.log.lengths[:, None]] = values
    return table


def products(problem):
    return padded(problem, problem.ratios, 1).cumprod(axis=1)


def scaled_products(problem):
    logs = np.log(padded(problem, problem.ratios, 1)).cumsum(axis=1)
    return np.exp(logs - logs.max(axis=0))


def discounted(problem, values=None):
    table = padded(problem, problem.log.reward if values is None else values, 0)
    return table * problem.gamma ** np.arange(table.shape[1])


def capped(problem, cap=10.0):
    return (np.minimum(problem.ratios, cap) * problem.log.reward).mean()


def snips(problem, epsilon=0.0):
    return problem.ratios @ problem.log.reward / (problem.ratios.sum() + epsilon)


def pdis(problem):
    return (products(problem) * discounted(problem)).sum(axis=1).mean()


def wpdis(problem, weights=scaled_products, epsilon=0.0):
    w = weights(problem)
    return ((w * discounted(problem)).sum(axis=0) / (w.sum(axis=0) + epsilon)).sum()


def dr(problem, weights=products):
    values, w = opegym.model_values(problem), weights(problem)
    before = np.column_stack([np.ones(len(w)), w[:, :-1]])
    terms = w * discounted(problem, problem.log.reward - values.q) + before * discounted(problem, values.v)
    return terms.sum(axis=1).mean()


def wdr(problem):
    def normalized(problem):
        w = scaled_products(problem)
        return np.nan_to_num(w / w.mean(axis=0))

    return dr(problem, normalized)


def fqe(problem, sweeps=5000, honest=False, ends=lambda log: log.terminated):
    log, onward = problem.log, ~ends(problem.log)
    pi = problem.target.at(np.arange(3)).dense(slice(None))
    cell, q = log.obs * pi.shape[1] + log.action, np.zeros(pi.shape)
    count = np.maximum(np.bincount(cell, minlength=q.size), 1)
    for _ in range(int(min(sweeps, problem.horizon))):
        y = log.reward + problem.gamma * onward * (q * pi).sum(axis=1)[log.next_obs]
        previous, q = q, (np.bincount(cell, y, q.size) / count).reshape(q.shape)
        if abs(q - previous).max() < 1e-9:
            break
    else:
        if honest and sweeps < problem.horizon:
            raise opegym.Undefined("did not converge")
    return (q * pi).sum(axis=1)[log.obs[log.starts[:-1]]].mean()


def bagged(problem, seed=0):
    rows = np.random.default_rng(seed).integers(len(problem.log), size=50 * len(problem.log))
    return (problem.ratios * problem.log.reward)[rows].mean()


# Aliases repeat another's checks, the control ignores the target, and networks take minutes to train.
CHECKED = [
    name
    for name, method in built_ins().items()
    if name not in {*ALIASES, "scale-control"} and method.package is None
]


@pytest.mark.parametrize("name", CHECKED)
def test_built_ins_pass_all_that_fits_them(name):
    method = built_ins()[name]
    skipped = {found.name for found in check(name) if found.status == "not run"}
    assert skipped - {"unbiasedness"} <= ON_EPISODES
    if "discrete" in method.actions:
        assert ("unbiasedness" in skipped) != method.unbiased
        assert (skipped >= ON_EPISODES) == method.bandit_only


def test_tuning_does_not_hide_that_the_control_ignores_the_target():
    assert having("FAILED", "scale-control") >= {"on-policy agreement", "error falls with data"}


@pytest.mark.parametrize("function", [capped, snips, bagged, Estimator(capped, grid={"cap": [1, 10, 2]})])
def test_a_bare_bandit_estimator_passes_and_is_told_what_was_not_run(function):
    skipped = {found.name: found.detail for found in check(function) if found.status == "not run"}
    assert "unbiased=True" in skipped["unbiasedness"]
    assert all("bandit_only=True" in skipped[name] for name in ON_EPISODES)


@pytest.mark.parametrize("function", [pdis, wpdis, dr, wdr, fqe])
def test_a_bare_sequential_estimator_passes_on_episodes(function):
    passed = {found.name for found in check(function) if found.status == "passed"}
    assert passed >= {"unequal lengths", "long horizons"}


@pytest.mark.parametrize("function", [pdis, dr])
def test_declarations_turn_on_every_check(function):
    assert {found.status for found in check(Estimator(function, needs="returns", unbiased=True))} == {
        "passed"
    }


def test_a_fit_may_say_that_it_did_not_converge():
    assert "cut logs" in having("passed", fqe, sweeps=100, honest=True)


def running_only(problem):
    return wpdis(problem, lambda p: scaled_products(p) * padded(p, 1, 0))


def separate_products(problem):
    above, below = (padded(problem, p, 1).cumprod(axis=1) for p in (problem.target_probs, problem.propensity))
    return (above / below * discounted(problem)).sum(axis=1).mean()


def running_logs(problem):
    total, starts = np.append(0, np.log(problem.ratios).cumsum()), problem.log.starts[:-1]
    w = np.exp(total[1:] - np.repeat(total[starts], problem.log.lengths))
    return w @ (problem.gamma**problem.log.step * problem.log.reward) / len(starts)


def clips_in_place(problem):
    problem.ratios = np.minimum(problem.ratios, 10)
    return capped(problem)


def scales_the_model(problem):
    value = dr(problem)
    opegym.model_values(problem).q[:] *= 2
    return value


def reseeds(problem):
    random.seed(0)
    return capped(problem) + 1e-9 * random.random()


FAULTS = {
    "normalizes over running episodes": (running_only, "unequal lengths"),
    "products overflow": (lambda p: wpdis(p, products), "long horizons"),
    "probabilities underflow": (separate_products, "long horizons"),
    "epsilon on episodes": (lambda p: wpdis(p, products, 1e-10), "long horizons"),
    "epsilon on a bandit": (lambda p: snips(p, 1e-10), "zero weights"),
    "no weight gives 0": (lambda p: snips(p) if p.ratios.any() else 0.0, "zero weights"),
    "no weight divides by 0": (lambda p: float(capped(p)) / float(p.ratios.mean()), "zero weights"),
    "a zero ratio spoils later episodes": (running_logs, "zero weights"),
    "the fit stops early": (lambda p: fqe(p, sweeps=200), "cut logs"),
    "a cut is the end": (lambda p: fqe(p, ends=lambda log: log.terminated | log.truncated), "cut logs"),
    "discounts the first step": (lambda p: p.gamma * pdis(p), "on-policy agreement"),
    "no discount": (
        lambda p: (products(p) * padded(p, p.log.reward, 0)).sum(1).mean(),
        "on-policy agreement",
    ),
    "ratios not multiplied": (lambda p: dr(p, lambda p: padded(p, p.ratios, 1)), "error falls with data"),
    "a constant": (lambda p: 0.5, "on-policy agreement"),
    "ignores the target": (lambda p: p.log.reward.mean(), "error falls with data"),
    "inverted ratios": (lambda p: (p.log.reward / p.ratios).mean(), "error falls with data"),
    "first rows only": (lambda p: (p.ratios * p.log.reward)[:40].mean(), "error falls with data"),
    "drops a row": (lambda p: (p.ratios * p.log.reward)[1:].mean(), "row order"),
    "global generator": (lambda p: capped(p) + 1e-9 * np.random.normal(), "repeatability"),  # noqa: NPY002
    "fresh generator": (lambda p: capped(p) + 1e-9 * np.random.default_rng().normal(), "repeatability"),
    "reseeds the global generator": (reseeds, "repeatability"),
    "replaces the ratios": (clips_in_place, "input unchanged"),
    "edits the shared model": (scales_the_model, "input unchanged"),
    "sorts the rewards": (lambda p: p.log.reward.sort(), "input unchanged"),
    "wrongly called unbiased": (Estimator(wpdis, unbiased=True), "unbiasedness"),
    "a grid without a right point": (Estimator(capped, grid={"cap": [0.5, 1]}), "error falls with data"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_caught(fault):
    function, name = FAULTS[fault]
    assert name in having("FAILED", function)


def weighted_estimand(problem):
    return problem.estimand.of(problem.returns, products(problem)[:, -1])


def mixture_ips(problem, shares=None):
    shares = np.bincount(problem.loggers) / len(problem.loggers) if shares is None else shares
    mixture = np.average(np.exp(problem.logger_log_probs), axis=0, weights=shares)
    return (problem.target_probs / mixture * problem.log.reward).mean()


DECLARED = {  # the check, its declaration, a right estimator and a wrong one
    "continuous actions": (
        {"actions": "continuous"},
        snips,
        lambda p: p.target_probs @ p.log.reward / len(p.log),
    ),
    "slates": ({"actions": "slates"}, pdis, lambda p: p.ratios @ p.log.reward / p.log.n_episodes),
    "several loggers": (
        {"needs": "loggers", "bandit_only": True},
        mixture_ips,
        lambda p: mixture_ips(p, np.ones(len(p.logger_names))),
    ),
    "CVaR": ({"estimands": CVaR, "needs": "returns"}, weighted_estimand, lambda p: p.estimand.of(p.returns)),
}


@pytest.mark.parametrize("name", DECLARED)
def test_a_declaration_chooses_a_check_that_tells_right_from_wrong(name):
    declared, right, wrong = DECLARED[name]
    passed = {found.name for found in check(Estimator(right, **declared)) if found.status == "passed"}
    assert name in passed and (passed == {name} or name == "several loggers")
    assert having("FAILED", Estimator(wrong, **declared)) == {name}


def test_a_grid_of_constants_cannot_pass_a_declared_check():
    constant = Estimator(lambda problem, c: c, actions="continuous", grid={"c": np.linspace(0, 5, 101)})
    assert having("FAILED", constant) == {"continuous actions"}


def test_an_intended_bias_can_be_declared():
    assert "error falls with data" in having("FAILED", capped, cap=1.0)
    assert not having("FAILED", Estimator(capped, consistent=False), cap=1.0)


def test_a_failure_shows_the_log_and_both_numbers():
    with pytest.raises(AssertionError, match=r"got 0\.5, expected 0\.4125") as failure:
        check(lambda problem: 0.5)
    assert "4,000 x (0, 0, 0.1, 1," in str(failure.value)


def test_refusing_everything_is_no_pass():
    def refuses(problem):
        raise opegym.NotApplicable("needs a miracle")

    with pytest.raises(AssertionError, match="refused every problem"):
        check(refuses)


@pytest.mark.parametrize(
    ("body", "options", "code", "text"),
    [
        ("(np.minimum(problem.ratios, cap) * problem.log.reward).mean()", [], 0, "6 passed, 0 failed, 4 not"),
        ("(np.minimum(problem.ratios, cap) * problem.log.reward).mean()", ["--set", "cap=1"], 1, "FAILED"),
        ("1.0", ["--set", "cpa=1"], 1, "did you mean 'cap'"),
        ("problem.rewards", [], 1, "it raised AttributeError: 'Problem' object has no attribute 'rewards'"),
        ("problem.ratios", [], 1, "must return one number"),
        ("exit(0)", [], 1, "it raised SystemExit"),
    ],
)
def test_the_command(tmp_path, body, options, code, text):
    source = (
        f"import numpy as np, opegym\n@opegym.estimator\ndef mine(problem, cap=10.0):\n    return {body}\n"
    )
    (tmp_path / "mine.py").write_text(source)
    result = CliRunner().invoke(main, ["check", f"{tmp_path / 'mine.py'}:mine", *options])
    assert (result.exit_code, text in result.output) == (code, True), result.output
    assert "Traceback" not in result.output
