import gymnasium
import pytest

import opegym


@pytest.mark.parametrize(
    ("name", "lam", "plain"),
    [("clipped-ips", 1e300, "ips"), ("sg-ips", 0, "ips"), ("switch-dr", 1e300, "dr"), ("dr-os", 1e300, "dr")],
)
def test_without_shrinkage_each_is_its_backbone(name, lam, plain):
    behavior, target = (opegym.GaussianPolicy(lambda x: 0.5 * x[:, :1], std) for std in (1.0, 0.6))
    log = opegym.collect(gymnasium.make("opegym/Dosing-v0"), behavior, 100, seed=0)
    problem = opegym.Problem(log, target, behavior=behavior)
    assert opegym.estimate(problem, name, lam=lam).value == pytest.approx(
        opegym.estimate(problem, plain).value
    )
