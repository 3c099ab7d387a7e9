# The tests on real machines. .ci/run has every check, and reaches other platforms only through emulators.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # strop as users install it, without the other engines, which some of these platforms lack.
  installed:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025, windows-11-arm]
        python: ["3.11", "3.13"]
        exclude:
          - { runner: windows-11-arm, python: "3.11" } # llvmlite has no wheel
        include:
          - { runner: ubuntu-24.04-arm, best: neon-i8mm } # a Neoverse N2
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --constraint requirements-dev.txt . pytest hypothesis
      - run: python -m pytest -m "slow or not slow" tests/platforms/test_everywhere.py tests/platforms/test_detection.py
        env:
          STROP_TEST_BEST_TARGET: ${{ matrix.best }}

  # The README's test command.
  suite:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python dev.py pytest -n 2
