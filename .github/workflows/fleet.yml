# Acceptance and benchmarks on self-hosted hardware. docs/ci.md says how to turn it on.
name: Fleet

on:
  schedule:
    - cron: "17 2 * * *"
  push:
    branches: [main, master]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  HOSTS: .github/edge-hosts.toml
  HISTORY_BRANCH: edge-history

jobs:
  plan:
    # Every other job depends on this job, so a fork's code never reaches a host.
    if: >-
      vars.EDGE_FLEET == 'true' &&
      (github.event_name != 'pull_request' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      matrix: ${{ steps.hosts.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        run: python -m pip install -c constraints.txt .
      - name: List the hosts
        id: hosts
        env:
          RUNNERS_TOKEN: ${{ secrets.EDGE_RUNNERS_TOKEN }}
        run: |
          python -m edge_harness matrix "$HOSTS" --json matrix.json
          if [ -n "$RUNNERS_TOKEN" ]; then
            GH_TOKEN=$RUNNERS_TOKEN gh api --paginate "repos/$GITHUB_REPOSITORY/actions/runners" \
              --jq '.runners[]' >runners.jsonl
            python .github/scripts/online_hosts.py matrix.json runners.jsonl
          fi
          echo "matrix=$(tr -d '\n' <matrix.json)" >>"$GITHUB_OUTPUT"

  host:
    name: ${{ matrix.host }}
    needs: plan
    if: ${{ fromJSON(needs.plan.outputs.matrix).include[0] }} # An empty matrix is an error.
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: 240
    # A runner takes one job at a time. A concurrency group would cancel the jobs that wait.
    # Each command here works in both bash and PowerShell.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install
        id: install
        run: ${{ matrix.python }} .github/scripts/prepare_host.py
      - name: Acceptance
        run: >-
          python -m pytest -m m0 --route "${{ matrix.routes }}" --require-route
          ${{ matrix.options }} --edge-history=results/history.jsonl
          --junitxml=results/acceptance.xml
      - name: Benchmarks
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: >-
          python -m pytest benchmarks --clean-window --route "${{ matrix.routes }}"
          ${{ matrix.options }} --edge-history=results/history.jsonl
          --junitxml=results/benchmarks.xml
      - uses: actions/upload-artifact@v4
        if: ${{ always() && steps.install.outcome == 'success' }}
        with:
          name: host-${{ matrix.host }}
          path: |
            results/history.jsonl
            results/*.xml
          overwrite: true

  report:
    needs: [plan, host]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    outputs:
      written: ${{ steps.report.outcome == 'success' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        run: python -m pip install -c constraints.txt .
      - uses: actions/download-artifact@v5
        with:
          pattern: host-*
          path: arrived
      - name: Merge
        run: |
          .github/scripts/history_branch.sh fetch kept
          mkdir -p arrived
          python -m edge_harness history merge arrived --history report/sent.jsonl
          python -m edge_harness history merge kept/runs report/sent.jsonl
      - name: Report
        id: report
        run: |
          python -m edge_harness report --matrix "$HOSTS" --sent report/sent.jsonl \
            --output report/index.html --output report/README.md
          cat report/README.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: report
          path: |
            report/index.html
            report/README.md
            report/sent.jsonl
          overwrite: true
      - name: Compare
        run: python -m edge_harness compare --matrix "$HOSTS" --sent report/sent.jsonl

  # This job is separate, so that a pull request's code never runs with a token that can write.
  keep:
    needs: report
    if: >-
      !cancelled() && needs.report.outputs.written == 'true' &&
      (github.event_name == 'schedule' ||
      github.ref == format('refs/heads/{0}', github.event.repository.default_branch))
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: report
          path: report
      - name: Add to the history branch
        run: .github/scripts/history_branch.sh publish report
