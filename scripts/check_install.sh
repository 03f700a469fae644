#!/usr/bin/env bash
# Installs the checkout's last commit as users do, in new environments away from it, and tries each.
#
#   scripts/check_install.sh [wheel] [git]
#
# It needs a package index and about 4 GB of disk. Run by root, it also tries each as the user `nobody`,
# who must be able to run $PYTHON (default: python3).
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
chmod 755 "$work"
unset CDTRACK_DATABASE_URL MLFLOW_TRACKING_URI PYTHONPATH
users=("$(id -un)")
if [ "$(id -u)" = 0 ]; then users+=(nobody); fi

# as USER COMMAND...: in that user's own new home, with the present environment's commands.
as() {
    local user=$1 home="$work/$way-$1"
    shift
    install -d -o "$user" "$home"
    local command=(env "HOME=$home" "CDTRACK_HOME=$home/cdtrack" "PATH=$work/$way/bin:$PATH" "$@")
    if [ "$user" != "${users[0]}" ]; then command=(runuser -u "$user" -- "${command[@]}"); fi
    (cd "$home" && "${command[@]}")
}

stop_servers() {
    for user in "${users[@]}"; do
        if [ -d "$work/$way-$user/cdtrack" ]; then as "$user" cdtrack db stop || true; fi
    done
}

# expect TEXT COMMAND...
expect() {
    local text=$1 output
    shift
    output=$("$@" 2>&1) || true
    if [[ $output != *"$text"* ]]; then
        printf 'FAILED: %s\nExpected "%s" in:\n%s\n' "$*" "$text" "$output"
        exit 1
    fi
    echo "ok: $*"
}

pip_install() {
    "$work/$way/bin/pip" install --quiet --no-compile --constraint "$checkout/constraints.txt" "$1"
}

try_without_the_extra() {
    local user=${users[-1]}
    expect "No module named 'torch'" as "$user" python -c "import torch"
    expect "cdtrack, version" as "$user" cdtrack --version
    expect "Wrote study.toml" as "$user" cdtrack init
    # Enqueue reads no weights, so a model's outline will do.
    as "$user" python - <<'PY'
import json, pathlib, numpy, safetensors.numpy

model = pathlib.Path("model")
model.mkdir()
safetensors.numpy.save_file({"wte.weight": numpy.zeros((4, 8))}, model / "model.safetensors")
config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 2, "n_embd": 8}
(model / "config.json").write_text(json.dumps(config))
(model / "tokenizer.json").write_text("{}")
pathlib.Path("text.json").write_text(json.dumps([f"Sentence {number}." for number in range(4000)]))
pathlib.Path("plain.toml").write_text('name = "plain"\ndata.sources = "text.json"\nmodels = { name = "m", path = "model" }')
PY
    expect "32 added" as "$user" cdtrack enqueue plain.toml
    expect '"n": 32' as "$user" cdtrack sql --format json "SELECT count(*) AS n FROM cell_status"
    try_the_dashboard "$user"
    expect "[worker]" as "$user" cdtrack work
}

try_the_dashboard() {
    as "$1" python - <<'PY'
import subprocess, urllib.request

with subprocess.Popen(["cdtrack", "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as served:
    try:
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
        root = browser.open(served.stdout.readline().strip()).url
        for page in ("fleet", "cell?cell=1", "compare", "vega.js", "dashboard.js", "dashboard.css"):
            assert browser.open(root + page).read(), page
    finally:
        served.terminate()
PY
}

try_with_the_extra() {
    for user in "${users[@]}"; do
        as "$user" cdtrack demo --quick
        as "$user" test -s demo-report.html
        as "$user" cdtrack db upgrade
        try_the_dashboard "$user"
        echo "ok: demo, dashboard and db upgrade from the $way install, as $user"
    done
}

ways=("$@")
if [ $# = 0 ]; then ways=(wheel git); fi
way=${ways[0]}
trap 'stop_servers; rm -rf "$work"' EXIT
commit=$(git -C "$checkout" rev-parse HEAD)

for way in "${ways[@]}"; do
    "${PYTHON:-python3}" -m venv "$work/$way"
    if [ "$way" = wheel ]; then
        # From a clean copy, since a build takes up whatever an earlier one left.
        mkdir "$work/source"
        git -C "$checkout" archive "$commit" | tar -x -C "$work/source"
        "$work/wheel/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" "$work/source"
        rm -rf "$work/source"
        wheel=$(echo "$work"/cdtrack-*.whl)
        expect "['cdtrack', 'cdtrack_runner']" "$work/wheel/bin/python" -c "import sys, zipfile
print(sorted({name.split('/')[0] for name in zipfile.ZipFile(sys.argv[1]).namelist() if '.dist-info' not in name}))" "$wheel"
        pip_install "$wheel"
        try_without_the_extra
        pip_install "${wheel}[worker]"
    else
        # pip 23, which Debian 12 has, refuses this form of URL without a host.
        pip_install "cdtrack[worker] @ git+file://localhost$checkout@$commit"
    fi
    try_with_the_extra
    stop_servers
    rm -rf "${work:?}/$way" "$work/$way"-*
done
