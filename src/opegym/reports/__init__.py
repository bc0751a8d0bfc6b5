"""Tables, figures and pages, drawn from results. Nothing here runs an estimator.

From a result folder to its report:

    folder                    reads and writes the folder; `columns` names what is in its tables
    spec                      what a study asks of its report; `selection` finds those rows
    leaderboard, scorecard    who is best, by the rules in `statistics`
    plots/, figures/          single axes, and whole sheets of them; `style` names and colors them
    tables/                   tables for the terminal, the page, Markdown and LaTeX
    findings, page, report    all of these for one folder: computed once, written out, and from Python

`log_report` is what `opegym evaluate` shows.
"""
