#!/usr/bin/env bash
# The branch $HISTORY_BRANCH holds the latest report, and a file of records for each workflow run.
# Separate files never conflict, and never reach GitHub's file size limit.
#
#   history_branch.sh fetch DIR      check out the branch; afterwards DIR/runs exists
#   history_branch.sh publish DIR    add DIR's sent.jsonl, index.html and README.md, and push
set -euo pipefail

fetch() {
    local status=0
    git ls-remote --exit-code origin "refs/heads/$HISTORY_BRANCH" >/dev/null || status=$?
    if ((status == 0)); then
        git fetch -q --depth=1 origin "refs/heads/$HISTORY_BRANCH"
        git worktree add -q --detach "$1" FETCH_HEAD
    elif ((status == 2)); then # The branch does not exist yet. Every other status is an error.
        git worktree add -q --detach "$1"
        git -C "$1" switch -q --orphan "first-$RANDOM-$$"
    else
        exit "$status"
    fi
    mkdir -p "$1/runs"
}

publish() {
    local work
    for _ in 1 2 3 4 5; do
        work=$(mktemp -d)
        fetch "$work"
        cp "$1/sent.jsonl" "$work/runs/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT.jsonl"
        cp "$1/index.html" "$1/README.md" "$work"
        git -C "$work" add -A
        git -C "$work" -c user.name="github-actions[bot]" \
            -c user.email="41898282+github-actions[bot]@users.noreply.github.com" \
            commit -q --allow-empty -m "Record run $GITHUB_RUN_ID"
        # Another run may have pushed since the fetch.
        git push -q origin "$(git -C "$work" rev-parse HEAD):refs/heads/$HISTORY_BRANCH" && return
        sleep $((RANDOM % 5))
    done
    return 1
}

case ${1:-} in
fetch | publish) "$1" "${2:?name a folder}" ;;
*) echo "usage: history_branch.sh fetch|publish DIR" >&2 && exit 2 ;;
esac
