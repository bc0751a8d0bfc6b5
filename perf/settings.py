"""Problems with known truth from the development worlds of the built-in studies, for the scripts here."""

from collections.abc import Iterator

from opegym import Problem
from opegym.benchmarks.config.schema import read_study
from opegym.benchmarks.execution.cache import WorkerCache
from opegym.benchmarks.execution.plan import Planner
from opegym.benchmarks.execution.replication import Replication


def settings(
    study: str, rungs: dict[str, list[int]], logs: int
) -> Iterator[tuple[str, list[Problem], float]]:
    """(a label, problems on fresh logs, the truth) for these positions in the sweeps of a study's parts."""
    cache = WorkerCache()
    plans = Planner(read_study(study, {}, None, development=True), ["dm"]).settings()
    for part, positions in rungs.items():
        in_part = [plan for plan in plans if plan.labels["study"] == part]
        for plan in (in_part[position] for position in positions):
            problems = []
            for seed in range(logs):
                replication = Replication(list(plan.estimators.values()), seed, cache)
                replication.make_log()
                problems.append(replication.problem(plan.setting))
            target = cache.policy(plan.setting.target, replication.logging)
            yield plan.where, problems, replication.true_value(plan.setting, target, seed=1).value
