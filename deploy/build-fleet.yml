# A GitHub Actions workflow that builds what the fleet in dsprebuild.toml lacks, and publishes it to that file's cache.
# docs/how-to/run-the-server.md names the variable and the secrets that it takes.
name: Build the fleet's ops

on:
  push:
    branches: [main]
    paths: [dsprebuild.toml, .github/workflows/build-fleet.yml]
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: build-fleet

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Install dsprebuild
        env:
          SOURCE: ${{ vars.DSPREBUILD_SOURCE }}
        run: |
          python -m venv "$RUNNER_TEMP/dsprebuild"
          "$RUNNER_TEMP/dsprebuild/bin/pip" install "dsprebuild[build,s3] @ ${SOURCE:?Set the variable DSPREBUILD_SOURCE.}"

      # The managed toolchain makes ops that load on older systems than the runner's.
      - name: Build what is missing, and check that the fleet is covered
        env:
          DSPREBUILD_TOKEN: ${{ secrets.DSPREBUILD_TOKEN }}
          SIGNING_KEY: ${{ secrets.DSPREBUILD_SIGNING_KEY }}
        run: |
          if [ -n "$SIGNING_KEY" ]; then
            export DSPREBUILD_SIGNING_KEY="$RUNNER_TEMP/signing-key"
            trap 'rm -f "$DSPREBUILD_SIGNING_KEY"' EXIT
            (umask 077 && printf '%s\n' "$SIGNING_KEY" > "$DSPREBUILD_SIGNING_KEY")
          fi
          unset SIGNING_KEY
          "$RUNNER_TEMP/dsprebuild/bin/dsprebuild" build --fleet dsprebuild.toml --toolchain managed
          "$RUNNER_TEMP/dsprebuild/bin/dsprebuild" status --fleet dsprebuild.toml
