name: CI

on:
  push:
    branches: [main]
  pull_request:
  # For new advisories.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [lint, advisories, test, test-delegate-core, test-guest-core, dist]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /home/runner/.local/bin/micromamba
          init-shell: none
      # It fails without micromamba, where `make test` would skip tests.
      - if: matrix.target == 'test'
        run: sudo env PATH="$PATH" integration/setup.sh test
      - run: sudo make ${{ matrix.target }}
      - if: matrix.target == 'dist'
        uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist
