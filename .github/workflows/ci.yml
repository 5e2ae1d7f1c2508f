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
  quick:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ci/quick

  demo:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ci/demo

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    # The tests run Slurm's daemons as root, mount filesystems, and wait for orphaned processes to be reaped.
    container:
      image: debian:12
      options: --privileged --init
    steps:
      - name: Install git, so that the checkout is a repository
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates git
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # uv links its files into the environments instead of copying them, if both are on one filesystem.
      - run: ci/test
        env:
          UV_CACHE_DIR: /var/tmp/uv
