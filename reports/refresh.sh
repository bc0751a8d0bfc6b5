#!/usr/bin/env bash
# Runs the built-in studies into RESULTS (default: results), and copies their main files into reports/.
# reports/refresh.sh RESULTS STUDY... does so for those studies alone. Finished work in RESULTS is reused.
set -euo pipefail
reports=$(cd "$(dirname "$0")" && pwd)
wanted=" ${*:2} "
mkdir -p "${1:-results}" && cd "${1:-results}"

is_wanted() { [[ $wanted == "  " || $wanted == *" $1 "* ]]; }

copy() { # STUDY FIGURE-PATTERN...
    rm -rf "${reports:?}/$1" && mkdir "$reports/$1"
    cp "$1/summary.csv" "$reports/$1"
    for pattern in "${@:2}"; do cp "$1"/figures/$pattern.png "$reports/$1"; done
}

keep() { # STUDY FIGURE-PATTERN...
    is_wanted "$1" || return 0
    opegym run "$1" --out "$1"
    copy "$@"
}

if is_wanted standard; then
    every='from opegym.estimators.registry import built_ins, ALIASES
print(*(name for name, method in built_ins().items() if name not in ALIASES and not method.package), sep=",")'
    opegym run standard --out standard --set 'intervals=["safe"]' --estimators "$(python -c "$every")"
    copy standard scorecard ladders
    cp standard/scorecard.csv standard/tables/scorecard.md "$reports/standard"
    python "$reports/targets.py" standard > "$reports/standard/targets.txt"
fi

keep horizon 'horizon*'
keep support 'support-*' 'lspi-*'
keep robustness 'robustness*'
keep aliasing aliasing
keep cobs cobs
keep cartpole cartpole
keep coverage coverage-weights coverage-horizons
keep cief cief
keep open-bandit 'open-bandit*'
keep continuous 'continuous-*'
keep policy-selection selection
keep slates slates
keep loggers missing-actions poor-logger
keep risk risk
keep confounding bias assumed-odds sepsis
keep pc-paper 'pc-fig[2-5]-*-oracle' 'pc-fig2-*-data' pc-fig6 'pc-fig11-*' 'pc-fine-grid*' pc-rivals 'pc-similarity*'
keep pc-claims 'pc-worlds*'

if is_wanted policy-selection; then cp policy-selection/ranking.csv "$reports/policy-selection"; fi
if is_wanted pc-claims; then python "$reports/claims.py" pc-claims pc-paper --out "$reports/pc-claims"; fi
