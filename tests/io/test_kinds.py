"""Kinds of table that have one reading, and kinds that have two."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import InputError, Log
from opegym.core.tables import propensities
from opegym.core.tables.formats import parquet

ROWS = pd.DataFrame({"action": [0, 1, 0, 1, 1, 0], "reward": [1, 0, 4, 2, 0, 3]})
IDS = [7, 7, 7, 9, 9, 9]
ENDS = [0, 0, 1, 0, 0, 1]


def read(options=None, **columns):
    return Log.from_frame(ROWS.assign(**columns), **options or {})


@pytest.mark.parametrize(
    ("columns", "finished"),
    [
        ({"not_terminal": [1, 1, 0, 1, 1, 1]}, [True, False]),
        ({"episode_starts": [1, 0, 0, 1, 0, 0]}, [True, True]),
        ({"t": [0, 1, 2, 0, 1, 2]}, [True, True]),
        ({"terminals": [0, 0, 1, 0, 0, 0], "episode_terminals": ENDS}, [True, False]),
        ({"done": [0, 0, 1, 0, 0, 0], "terminal": ENDS}, [True, False]),  # SCOPE-RL
        ({"done": ENDS, "info": [{}, {}, {}, {}, {}, {"TimeLimit.truncated": True}]}, [True, False]),
        ({"done": ["no", "no", "yes", "no", "no", "yes"], "step": [5, 6, 7, 8, 9, 10]}, [True, True]),
        ({"episode": IDS, "step": [0, 1, 2, 3, 4, 5]}, [True, True]),
        ({"episode": IDS, "step": ["day9", "day10", "day11"] * 2}, [True, True]),
        ({"episode": IDS, "step": ["w1 d9", "w1 d10", "w2 d1"] * 2}, [True, True]),
        ({"episode": IDS, "step": list("abdabc")}, [True, True]),
        (
            {
                "episode": IDS,
                "step": pd.Categorical(["noon", "dusk", "dark"] * 2, ["noon", "dusk", "dark"], True),
            },
            [True, True],
        ),
        ({"episode": IDS, "step": ["9:00", "9:30", "10:00"] * 2}, [True, True]),
        (
            {
                "episode": IDS,
                "step": pd.to_datetime(["2024-01-01", "2024-01-05", "2024-03-01"] * 2, utc=True),
            },
            [True, True],
        ),
        ({"done": ENDS, "session_id": IDS, "is_last": ENDS, "weight": 1}, [True, True]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_two_episodes(columns, finished):
    log = read(**columns)
    assert (log.starts.tolist(), log.order, log.finished.tolist()) == ([0, 3, 6], None, finished)


@pytest.mark.parametrize(
    "columns",
    [
        {"t": range(6)},
        {"t": [0, 1, 0, 1, 1, 0]},
        {"session_id": range(6)},
        {"user_id": [7, 9, 9, 8, 7, 9]},
        {"user_id": 7},
        {"trial": range(6)},
        {"discount": [0, 0.1, 0.2, 0, 0.1, 0]},
        {"discount": [0, 0, 1, 0, 1, 0]},
        {"d": [1, 0, 1, 1, 0, 1]},
        {"truncated": 0},
        {"session_length": IDS},
        {"impression_id": range(6), "position": IDS},
    ],
    ids=" ".join,
)
def test_still_a_bandit(columns):
    assert read(**columns).n_episodes == 6


@pytest.mark.parametrize(
    ("columns", "option"),
    [
        ({"session": IDS}, "--episode"),
        ({"user_id": IDS}, "--episode"),
        ({"Customer": list("bbaacc")}, "--episode"),
        ({"user": IDS, "done": [0, 0, 0, 0, 0, 1]}, "--episode"),
        ({"patient": IDS}, "--episode"),
        ({"trial": IDS}, "--episode"),
        ({"trial": [1, 2, 3] * 2}, "--step"),
        ({"discount": [0.99, 0.99, 0] * 2}, "called done"),
        ({"discount": [1, 0.9, 0.81] * 2}, "called done"),
        ({"step_type": [0, 1, 2] * 2}, "called done"),
        ({"step_type": ["StepType.FIRST", "StepType.MID", "StepType.LAST"] * 2}, "called done"),
        ({"d": ENDS}, "--terminated"),
        ({"ICUSTAY_ID": IDS}, "--episode"),
        ({"patientId": IDS, "done": [0, 0, 0, 0, 0, 1]}, "--episode"),
        ({"user": IDS, "episode": 0}, "--episode"),
        ({"mask": [1, 1, 0, 1, 1, 1], "episode": IDS}, "Drop those rows"),
        ({"is_done": 0, "episode": IDS}, "--terminated"),
        ({"slate_id": IDS}, "--impression"),
        ({"is_last": ENDS}, "--terminated"),
        ({"hit_time_limit": [0, 0, 0, 0, 0, 1], "episode": IDS}, "--truncated"),
        ({"prob": 0.5}, "--propensity"),
        ({"old_logprobs": -0.7}, "--log-propensity"),
        ({"sample_weight": [1, 1, 1, 10, 10, 1]}, "sampling weight"),
        ({"event_time": [3, 2, 1, 3, 2, 1], "episode": IDS}, "--step"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_an_unused_lookalike_stops_the_run_until_it_is_ignored(columns, option):
    name = next(iter(columns))
    with pytest.raises(InputError, match=f"{option}.*--ignore '{name}'"):
        read(**columns)
    assert len(read({"ignore": name}, **columns)) == 6


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"obs": [0, 1, 2] * 2, "next_obs": [1, 2, 3] * 2}, "no id, step or end flag"),
        ({"step": range(6)}, "never restarts"),
        ({"step": [0, 0, 1, 1, 2, 2]}, "name the episode's id"),
        ({"episode": IDS, "step": [0, 1, 3, 0, 1, 2]}, "lacks step 2"),
        ({"episode": IDS, "step": ["01/02/2024", "02/01/2024", "03/01/2024"] * 2}, "day or month first"),
        ({"episode": IDS, "step": ["morning", "noon", "evening"] * 2}, "no known order"),
        ({"episode": 1, "done": ENDS}, "comes before the episode's last step"),
        ({"done": ENDS, "obs": [1, 5, 2, 4, 0, 3], "next_obs": [2, 6, 3, 5, 1, 4]}, "not the next row's obs"),
        ({"done": [0, None, 1, 0, 0, 1]}, "done, row 1"),
        ({"episode": ["1.23457E+17"] * 6}, "lost digits"),
        ({"episode": np.float32(2**25)}, "too large for a float"),
        ({"obs": ["[0.1 0.2 ... 0.9]"] * 6}, "values left out"),
        ({"obs": ["[0.1, 0.2]"] * 3 + ["[0.3, 0.4]", "[0.5, 0.6]", "[0.1, 0"]}, "row 5"),
        ({"propensity": [2, 4, 2, 4, 4, 2]}, "an inverse propensity"),
        ({"propensity": [[0.5, 0.5]] * 6}, "--behavior"),
        (
            {
                "episode": IDS,
                "done": [0, 1, 1, 0, 0, 1],
                "reward": [1, 1, 0, 1, 1, 1],
                "propensity": [1, 1, 0, 1, 0, 1],
            },
            "row 4",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(columns, message):
    with pytest.raises(InputError, match=message):
        read(**columns)


def test_ids_in_several_columns_and_keys_in_objects():
    log = read(
        {"episode": "user,episode", "reward": "result.paid"}, user=IDS, episode=0, result=[{"paid": 5}] * 6
    )
    assert (log.episode_ids.tolist(), log.returns().tolist()) == (["7,0", "9,0"], [15, 15])


def test_one_hot_columns_name_their_actions():
    frame = pd.DataFrame({"shown_b": [1, 0], "shown_a": [False, True], "shown_c": 0, "reward": 1})
    log = Log.from_frame(frame, action="shown_*")
    assert (log.action.tolist(), log.labels.tolist(), log.n_actions) == ([1, 0], ["a", "b", "c"], 3)


@pytest.mark.parametrize(
    ("text", "message"), [('{"action": 1, "reward": 0}', "JSON"), ("1:-1:0.5 | day", "Vowpal")]
)
def test_other_text_is_named(tmp_path, text, message):
    (tmp_path / "log.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        opegym.read_log(tmp_path / "log.txt")


def test_scope_rl_pads_its_blocks():
    log = read(done=[0, 1, 1, 0, 0, 0], terminal=ENDS, reward=[1, 1, 0, 1, 1, 1])
    assert (log.starts.tolist(), log.finished.tolist()) == ([0, 2, 5], [True, False])


@pytest.mark.parametrize("flags", [[0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0]])
def test_a_final_state_gives_the_last_successor(flags):
    gaps = {"action": [0, 1, None, 1, 1, None], "reward": [1, 0, None, 2, 0, None]}
    log = read(**gaps, episode=IDS, state=range(6), terminated=flags)
    assert (log.next_obs.tolist(), log.finished.tolist()) == ([1, 2, 4, 5], [True, False])


@pytest.mark.parametrize(
    "cell",
    [
        *(
            "[0.5, -2]",
            "[ 0.5 -2. ]",
            "(0.5, -2)",
            "{0.5,-2}",
            "c(0.5, -2)",
            "0.5 -2",
            "0.5;-2",
            "[[0.5]\n [-2]]",
        ),
        *(
            "tensor([ 0.5000, -2.0000], device='cuda:0')",
            "(array([0.5, -2.], dtype=float32), {})",
            '["0.5", "-2"]',
        ),
        *("{b=-2, a=0.5}", "{'a': array([0.5]), 'b': np.int64(-2)}", '{"a": {"x": 0.5}, "b": [-2]}'),
    ],
)
def test_a_cell_is_features_however_it_was_printed(cell):
    assert read(state=cell).obs.tolist() == [[0.5, -2]] * 6


def test_other_cells_that_are_features():
    assert read(state="(14, 10, False)").obs[0].tolist() == [14, 10, 0]
    assert read(state=[["news"], ["art", "news"]] * 3).obs[:2].tolist() == [[0, 1], [1, 1]]
    assert read(state=[{"city": "b", "age": 3}, {"city": "a"}] * 3).obs[0].tolist() == [3, 0, 1]
    assert np.isnan(read(state=[[1.0, 2.0], None] * 3).obs[1]).all()
    assert read(state=pd.cut([1, 2, 3, 1, 2, 3], 2)).obs.dtype.kind == "U"


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ([[0], [1]] * 3, [0, 1]),
        (["[0. 1.]", "[1. 0.]"] * 3, [1, 0]),
        (["1.0", 2, "1", 2.0, 1, "2e+00"], [1, 2]),
        (["(none)", "show(video)"] * 3, ["(none)", "show(video)"]),
        (["1e5", "2e3"] * 3, ["1e5", "2e3"]),
        ([0.99, 1.99] * 3, ["0.99", "1.99"]),
        ([[0, 2], [1, 1]] * 3, ["0,2", "1,1"]),
    ],
)
def test_actions(action, expected):
    assert read(action=action).to_frame().action[:2].tolist() == expected


def test_continuous_actions_keep_their_log_densities():
    log = read(action=[[0.1 * k, -1.0] for k in range(6)], log_prob=[900, 0, 0, 0, 0, -900])
    assert (log.action.shape, log.log_propensity[[0, -1]].tolist()) == ((6, 2), [900, -900])


def test_actions_that_pile_up_on_a_bound_were_clipped():
    drawn = np.random.default_rng(0).normal(size=(500, 3))
    columns = {
        "action_0": drawn[:, 0].clip(-1, 0.4),
        "action_1": drawn[:, 1].clip(None, 2),
        "action_2": drawn[:, 2].round(3),
    }
    log = Log.from_frame(pd.DataFrame(columns).assign(reward=0))
    assert (log.action_space.low.tolist(), log.action_space.high.tolist()) == (
        [-1, -np.inf, -np.inf],
        [0.4, 2, np.inf],
    )
    assert "clipped" in log.columns


def test_a_propensity_score_is_told_from_a_propensity():
    def is_refused(values, action):
        try:
            propensities.refuse_one_actions_chance(values, action, None, "score")
        except InputError:
            return True
        return False

    rng = np.random.default_rng(0)
    false_alarms = 0
    for rows in [10, 30, 300] * 100:
        score = rng.beta(*rng.uniform(1, 8, 2), rows)
        action = (rng.random(rows) < score).astype(int)
        false_alarms += is_refused(np.where(action, score, 1 - score), action)
    assert false_alarms <= 3
    for low, high in (0.1, 0.9), (0.05, 0.3), (0.7, 0.7):
        score = rng.uniform(low, high, 500)
        assert is_refused(score, (rng.random(500) < score).astype(int))


def test_propensities_that_cannot_be_right_are_doubted():
    rng = np.random.default_rng(0)
    action = np.where(rng.random(2000) < 0.2, rng.integers(4, size=2000), 0)
    assert propensities.doubt(np.where(action, 0.05, 0.85), action, None) is None
    assert "action 0 occurs too often" in propensities.doubt(np.full(2000, 0.25), action, None)
    assert "too few rows" in propensities.doubt(np.full(2000, 0.85), action, None)


def test_ten_thousand_columns(tmp_path):
    names = ",".join(f"obs_{i}" for i in range(10_000))
    (tmp_path / "log.csv").write_text(f"action,reward,{names}\n" + f"0,1{',0.5' * 10_000}\n" * 3)
    assert opegym.read_log(tmp_path / "log.csv").obs.shape == (3, 10_000)
    (tmp_path / "log.csv").write_text("action,reward" + ",x" * 50_000)
    with pytest.raises(InputError, match="the limit is 50,000"):
        opegym.read_log(tmp_path / "log.csv")


@pytest.mark.parametrize("long", [1, 100])
def test_parquet_types_and_partitions(tmp_path, monkeypatch, long):
    monkeypatch.setattr(parquet, "LONG", long)
    parquet.connect().execute(f"""COPY (
        SELECT ['b', 'a'][i % 2 + 1] AS action, (i / 4)::DECIMAL(9, 2) AS reward, '0' || (i // 2) AS episode,
               to_timestamp(9 - i) AS step, {{'x': i, 'y': [i, if(i = 0, NULL, 1)]}} AS state
        FROM range(4) AS steps(i)) TO '{tmp_path / "log"}' (FORMAT parquet, PARTITION_BY episode)""")
    log = opegym.read_log(tmp_path / "log")
    assert (log.episode.tolist(), log.step.tolist()) == (["00", "00", "01", "01"], [1, 0, 1, 0])
    assert (log.labels[log.action].tolist(), log.reward.tolist()) == (list("baba"), [0, 0.25, 0.5, 0.75])
    np.testing.assert_array_equal(log.obs[:2], [[0, 0, np.nan], [1, 1, 1]])


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.savez(tmp_path / "log.npz", actions=[0, 1], rewards=[1, 0], infos=np.array([{}, {}]), other=np.eye(5))
    assert len(opegym.read_log(tmp_path / "log.npz")) == 2
    with pytest.raises(InputError, match="pickled"):
        opegym.read_log(tmp_path / "log.npz", obs="infos")


@pytest.mark.parametrize("name", ["log.xlsx", "log.parquet", "log.h5", "log.csv.gz", "log.npz", "log.json"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04 not what its name says")
    with pytest.raises(InputError, match=name):
        opegym.read_log(tmp_path / name)


def test_two_sheets_that_could_be_the_log(tmp_path):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        ROWS.to_excel(book, sheet_name="May")
        ROWS[:2].to_excel(book, sheet_name="June")
    with pytest.raises(InputError, match="'May', 'June'"):
        opegym.read_log(tmp_path / "log.xlsx")
    assert len(opegym.read_log(tmp_path / "log.xlsx", sheet="June")) == 2


@pytest.mark.parametrize("name", ["step_num", "timesteps", "t"])
def test_a_step_of_a_rarer_name_shows_episodes_only_if_it_restarts(name):
    assert read(**{name: [0, 1] * 3}).n_episodes == 3
    assert read(**{name: range(6)}).n_episodes == 6


@pytest.mark.parametrize(
    ("columns", "advice"),
    [
        ({"stage": [1, 2, 3] * 2}, "--step 'stage'"),
        ({"episode": IDS, "turn": [1, 0, 2, 0, 2, 1]}, "--step 'turn'"),
        ({"episode": IDS, "time": [0.5, 0.2, 0.9, 1.1, 1.2, 1.3]}, "--step 'time'"),
        ({"id": IDS}, "--episode 'id'"),
        ({"masks": [1, 1, 0] * 2}, "not_done"),
        ({"episode": IDS, "step": ["Q3-2020", "Q4-2020", "Q1-2021"] * 2}, "in no known order"),
        ({"episode": ["a", "", "", "b", "", ""]}, "merged"),
        ({"impression": IDS, "position": [1, 2, 3, 1, 2, 4]}, "slate lacks position 3.*--position"),
    ],
)
def test_what_would_group_or_order_the_rows_otherwise_stops_the_run(columns, advice):
    with pytest.raises(InputError, match=advice):
        read(**columns)


def test_a_duration_and_a_row_id_change_nothing():
    assert read(done=ENDS, time=[0.5, 0.2, 0.9] * 2, id=range(6), stage=[3, 1, 1] * 2).n_episodes == 2


@pytest.mark.parametrize(
    "steps",
    [
        ["1 day 02:00:00", "09:00:00", "2 days"],
        ["2h", "90min", "1 day"],
        ["Mar 2021", "Jan 2021", "Apr 2021"],
        pd.Categorical(["dusk", "noon", "dark"], ["noon", "dusk", "dark"], ordered=True),
    ],
)
def test_steps_that_do_not_sort_as_text(steps):
    log = Log.from_arrays(action=[0, 0, 0], reward=[2, 1, 3], episode=[1, 1, 1], step=steps)
    assert log.step.tolist() == [1, 0, 2]


def test_an_index_without_names_may_hold_the_episodes(tmp_path):
    levels = ROWS.set_index([np.array(IDS), np.arange(6) % 3])
    levels.to_csv(tmp_path / "log.csv")
    for reader, source in [
        (opegym.read_log, tmp_path / "log.csv"),
        (Log.from_frame, levels),
        (Log.from_frame, levels.droplevel(1)),
    ]:
        with pytest.raises(InputError, match="--episode 'level_0'"):
            reader(source)
        assert reader(source, episode="level_0").n_episodes == 2


def test_rounded_continuous_actions_do_not_pass_for_labels():
    doses = pd.DataFrame({"action": np.arange(200) % 20 / 10, "reward": 1.0})
    with pytest.raises(InputError, match="continuous and rounded"):
        Log.from_frame(doses.assign(propensity=1 / 2))
    assert len(Log.from_frame(doses.assign(propensity=1 / 20)).labels) == 20


@pytest.mark.parametrize("obs", [[{"y": 2, "x": 0.5}, {"x": 1, "y": 3}], ["[0.5, 2]", "[1, 3]"]])
def test_arrays_of_objects_and_printed_lists_are_features(obs):
    assert Log.from_arrays(action=[0, 1], reward=[0, 1], obs=obs).obs.tolist() == [[0.5, 2], [1, 3]]


@pytest.mark.parametrize(
    "form",
    [
        "{} 0 2",
        "{},0,2",
        "{};0;2",
        "Array([{}., 0., 2.], dtype=float32)",
        "tf.Tensor([{}. 0. 2.], shape=(3,), dtype=float32)",
        "WrappedArray({}.0, 0.0, 2.0)",
    ],
)
def test_more_printings_of_a_vector(form):
    assert read(state=[form.format(n) for n in range(6)]).obs.tolist() == [[n, 0, 2] for n in range(6)]


def test_ids_in_parts_and_grouped_digits_are_no_lists():
    assert read(episode=["1|2"] * 3 + ["1|3"] * 3).n_episodes == 2
    with pytest.raises(InputError, match="thousands"):
        read(state=["1 200", "3 400"] * 3)


def test_the_chance_of_one_among_three_actions_is_doubted():
    rng = np.random.default_rng(0)
    probs = rng.dirichlet([1, 1, 1], 2000)
    action = (rng.random((2000, 1)) > probs.cumsum(axis=1)).sum(axis=1)
    assert "occurs too often" in propensities.doubt(probs[:, 0], action, None)
    assert propensities.doubt(probs[np.arange(2000), action], action, None) is None


def test_a_parquet_column_of_row_ids_is_counted_and_not_loaded(tmp_path, monkeypatch):
    rows = (
        "SELECT i % 2 AS action, 1 AS reward, 'r' || i AS id, 's' || (i // 2) AS session FROM range(4) t(i)"
    )
    parquet.connect().execute(f"COPY ({rows}) TO '{tmp_path / 'log.parquet'}'")
    loaded = []
    of = parquet.Column.of
    monkeypatch.setattr(parquet.Column, "of", lambda name, cells: loaded.append(name) or of(name, cells))
    with pytest.raises(InputError, match="--episode 'session'"):
        opegym.read_log(tmp_path / "log.parquet")
    assert loaded == ["action", "reward", "session"]


@pytest.mark.parametrize("users", [2, 20, 500, 5000])
def test_users_who_recur_in_no_order_are_a_bandits(users):
    ids = np.random.default_rng(users).zipf(1.5, 1000) % users
    assert Log.from_frame(pd.DataFrame({"user_id": ids, "action": 0, "reward": 1})).n_episodes == 1000


def test_a_few_long_batches_need_no_option():
    batches = [pd.DataFrame({"action": 0, "reward": np.ones(rows)}) for rows in (1500, 2)]
    assert opegym.Log.from_frame(pd.concat(batches)).n_episodes == 1502


def test_an_index_that_restarts_may_count_the_steps(tmp_path):
    joined = pd.concat([ROWS[:4], ROWS[:2]])
    joined.to_csv(tmp_path / "log.csv")
    for reader, source in (opegym.read_log, tmp_path / "log.csv"), (Log.from_frame, joined):
        with pytest.raises(InputError, match=r"--step 'index'.*--ignore 'index'"):
            reader(source)
        assert reader(source, step="index").lengths.tolist() == [4, 2]
        assert reader(source, ignore="index").n_episodes == 6
    assert Log.from_frame(ROWS.iloc[[3, 0, 3, 5, 1, 0]]).n_episodes == 6


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("T-3,T-2,T-1", [0, 1, 2]),
        ("T+1,T-1,T0", [2, 0, 1]),
        ("day -1,day -10,day -2", [2, 0, 1]),
        ("-1h,-3h,-2h", [2, 0, 1]),
        ("day-1,day-3,day-2", [0, 2, 1]),
        ("T-1,T-2,T-3", "minus sign"),
        ("day-3,day-2,day-1", "minus sign"),
        ("3 days ago,2 days ago,1 day ago", "backwards"),
    ],
)
def test_steps_before_an_event(steps, expected):
    columns = {"action": [0] * 3, "reward": [1] * 3, "episode": [1] * 3, "step": steps.split(",")}
    for reader in lambda: Log.from_arrays(**columns), lambda: Log.from_frame(pd.DataFrame(columns)):
        if isinstance(expected, str):
            with pytest.raises(InputError, match=f"{expected}.*--step"):
                reader()
        else:
            assert reader().step.tolist() == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["(3,[0,2],[0.5,-2.0])", "(3,[],[])", "[1.0,2.0,3.0]"],
        ["SparseVector(3, {0: 0.5, 2: -2.0})", "SparseVector(3, {})", "DenseVector([1.0, 2.0, 3.0])"],
        [
            {"type": 0, "size": 3, "indices": [0, 2], "values": [0.5, -2]},
            {"type": 0, "size": 3, "indices": [], "values": []},
            {"type": 1, "size": None, "indices": None, "values": [1, 2, 3]},
        ],
    ],
)
def test_sparks_sparse_vectors(cells):
    for written in cells, list(map(str, cells)):
        assert read(state=written * 2).obs.tolist() == [[0.5, 0, -2], [0, 0, 0], [1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("cell", "cause"), [("(3,[3],[1.0])", "indices"), ("(999999999,[3],[1.0])", "limit")]
)
def test_a_sparse_vector_that_cannot_be_read(cell, cause):
    with pytest.raises(InputError, match=f"state, row 0.*{cause}"):
        read(state=cell)


def test_a_sparse_vector_in_parquet(tmp_path):
    sparse = "{'type': 0, 'size': 3, 'indices': [2], 'values': [0.5::DOUBLE]}"
    full = "{'type': 1, 'size': NULL, 'indices': NULL, 'values': [1, 2, 3]}"
    rows = f"SELECT 0 AS action, 1 AS reward, unnest([{sparse}, {full}]) AS features"
    parquet.connect().execute(f"COPY ({rows}) TO '{tmp_path / 'log.parquet'}'")
    assert opegym.read_log(tmp_path / "log.parquet").obs.tolist() == [[0, 0, 0.5], [1, 2, 3]]


def test_arrays_may_state_their_number_of_actions(tmp_path):
    np.savez(tmp_path / "log.npz", actions=[0, 1], rewards=[1, 0], n_actions=4)
    assert opegym.read_log(tmp_path / "log.npz").n_actions == 4


def test_a_target_whose_index_is_in_another_order_is_refused():
    frame = ROWS.assign(propensity=0.5, chance=np.arange(6) / 10)
    ordered = frame.sort_values("reward")
    log = Log.from_frame(ordered)
    with pytest.raises(InputError, match="in another order"):
        opegym.Problem(log, frame.chance)
    assert opegym.Problem(log, frame.chance.loc[ordered.index]).target_probs.tolist() == list(ordered.chance)
