# One job for each session that .ci/run runs.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install nox
      - id: list
        shell: bash
        run: |
          sessions=$({ nox --list --json && nox --list --json --tags back-ends; } |
            jq --slurp --compact-output 'add | map(.session)')
          echo "sessions=$sessions" >> "$GITHUB_OUTPUT"

  session:
    name: ${{ matrix.session }}
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.list.outputs.sessions) }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # `api` reads earlier commits.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox --session "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
      - if: matrix.session == 'docs' || matrix.session == 'build'
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.session }}
          path: ${{ matrix.session == 'docs' && 'build/docs' || 'dist' }}
