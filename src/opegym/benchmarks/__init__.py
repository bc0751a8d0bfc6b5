"""Running estimators: in studies, on a user's log (`evaluation`), and against known answers (`checks`).

The work of a study has five nouns:

    study     a file of keys, parts and sweeps
    setting   one point of its sweeps, with one target: a row of truth.csv
    task      one thing to compute in a setting: its truth, one estimator or one learner
    record    a task's outcome on one seed, as the checkpoint keeps it
    job       tasks that share their logs, with the seeds to run them on, sent to one worker

`runner` reads a study with `config`, computes records with `execution`, and makes tables with `summary`.
"""
