# Called from a workflow of the SGLang repository. docs/pull-requests.md has the caller.
name: radixspec

on:
  workflow_call:
    inputs:
      radixspec-repository:
        description: The owner/name that holds radixspec
        type: string
        required: true
      radixspec-ref:
        description: Its tag or commit
        type: string
        default: main
      cores:
        type: string
        default: python,rust
      fuzz-seconds:
        description: Each shard's budget in a scheduled run
        type: number
        default: 3600
      gpu-runner:
        description: The label of a runner that has CUDA and SGLang's requirements. Without one, no GPU job runs.
        type: string
        default: ""
    secrets:
      radixspec-token:
        description: A token that can read radixspec's repository, if that is private
        required: false

permissions:
  contents: read

env:
  CORES: ${{ inputs.cores }}

jobs:
  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: { path: sglang, fetch-depth: 2, persist-credentials: false }
      - uses: actions/checkout@v4
        with:
          repository: ${{ inputs.radixspec-repository }}
          ref: ${{ inputs.radixspec-ref }}
          token: ${{ secrets.radixspec-token || github.token }}
          path: radixspec
          persist-credentials: false
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/uv
            ~/.cache/radixspec/cargo
            ~/.cache/radixspec/crate-*
            ~/.cache/sglang
            ~/.cache/torch_extensions
            ~/.cargo/registry
          key: radixspec-${{ runner.os }}-${{ hashFiles('radixspec/pyproject.toml', 'sglang/python/pyproject.toml', 'sglang/rust/**') }}
          restore-keys: radixspec-${{ runner.os }}-
      # A pull request is checked out as a merge commit, whose first parent is the base.
      - run: >-
          radixspec/scripts/run check --sglang sglang --base HEAD^1 --cores "$CORES"
          --junit out/junit.xml --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: radixspec-gate, path: out }

  fuzz:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
        with: { path: sglang, persist-credentials: false }
      - uses: actions/checkout@v4
        with:
          repository: ${{ inputs.radixspec-repository }}
          ref: ${{ inputs.radixspec-ref }}
          token: ${{ secrets.radixspec-token || github.token }}
          path: radixspec
          persist-credentials: false
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/uv
            ~/.cache/radixspec/cargo
            ~/.cache/radixspec/crate-*
            ~/.cache/sglang
            ~/.cache/torch_extensions
            ~/.cargo/registry
          key: radixspec-${{ runner.os }}-${{ hashFiles('radixspec/pyproject.toml', 'sglang/python/pyproject.toml', 'sglang/rust/**') }}
          restore-keys: radixspec-${{ runner.os }}-
      - env:
          BUDGET: ${{ inputs.fuzz-seconds }}
          SHARD: ${{ matrix.shard }}
        run: >-
          radixspec/scripts/run fuzz --sglang sglang --cores "$CORES" --budget "$BUDGET"
          --seed "$GITHUB_RUN_ID" --shard "$SHARD/4" --out "out/radixspec-shard-$SHARD"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: radixspec-shard-${{ matrix.shard }}
          path: out/radixspec-shard-${{ matrix.shard }}

  merge:
    needs: fuzz
    if: ${{ !cancelled() && needs.fuzz.result != 'skipped' }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          repository: ${{ inputs.radixspec-repository }}
          ref: ${{ inputs.radixspec-ref }}
          token: ${{ secrets.radixspec-token || github.token }}
          path: radixspec
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with: { pattern: radixspec-shard-*, path: out }
      - run: pipx run --spec ./radixspec radixspec merge out --markdown "$GITHUB_STEP_SUMMARY"

  # Never for a pull request, whose code would run on your own machine.
  gpu:
    if: github.event_name != 'pull_request' && inputs.gpu-runner != ''
    runs-on: ${{ inputs.gpu-runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: { path: sglang, persist-credentials: false }
      - uses: actions/checkout@v4
        with:
          repository: ${{ inputs.radixspec-repository }}
          ref: ${{ inputs.radixspec-ref }}
          token: ${{ secrets.radixspec-token || github.token }}
          path: radixspec
          persist-credentials: false
      # A system's Python may refuse installs, and the runner's own may itself be an environment.
      - run: |
          python3 -m pip install --target "$RUNNER_TEMP/radixspec" "./radixspec[pytest]"
          echo "PYTHONPATH=$PWD/sglang/python:$RUNNER_TEMP/radixspec" >> "$GITHUB_ENV"
      - run: OUT="$PWD/out" radixspec/scripts/test-gpu --cores "$CORES" --sglang "$PWD/sglang"
      - if: always()
        run: cat out/gpu-report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: radixspec-gpu, path: out }
