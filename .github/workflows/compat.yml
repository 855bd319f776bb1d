# PyTorch may change a private name in any release, with no commit of ours to start CI.
name: Compatibility

on:
  schedule:
    - cron: "17 4 * * 1" # Mondays
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compat:
    name: compat(${{ matrix.torch }})
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        torch: [oldest, newest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox --session "compat(${{ matrix.torch }})"
