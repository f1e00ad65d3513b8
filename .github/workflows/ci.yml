name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    # The build installs Debian's packages by name, and the tests make network namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Tests on JAX 0.9.1
            targets: test
          - name: Tests on the newest JAX
            targets: test-newest
          - name: Long tests
            targets: test-long
          - name: Sanitizers
            targets: test-asan test-tsan test-planted
          - name: Linters
            targets: lint check-bindings
          - name: Wheel
            targets: test-install check-reproducible
            upload: true
    steps:
      - uses: actions/checkout@v4
        with:
          # pip cannot install from the URL of a shallow clone.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Set up
        run: |
          git config --global --add safe.directory '*'
          rustup component add clippy rustfmt
          tools/need python3-venv
      - run: make ${{ matrix.targets }}
      - if: matrix.upload
        uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/moeway-*.whl
          if-no-files-found: error
