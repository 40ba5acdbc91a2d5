name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:  # A release runs it first.

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # On the signed release of mount-s3, and on rclone as a machine without it does.
        command: [hack/test --mountpoint, hack/test]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          fetch-depth: 0  # The last release's code comes from the history.
      - name: Check that the node and cluster suites will run on cgroup v2
        run: test "$(stat --file-system --format=%T /sys/fs/cgroup)" = cgroup2fs
      # The lab needs root for its namespaces, and installs its own tools.
      - run: sudo ${{ matrix.command }}

  image:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        target: [mountpoint, rclone]
        include:
          - target: mountpoint
            backend: mount-s3
          - target: rclone
            backend: rclone
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    env:
      TARGET: ${{ matrix.target }}
      BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: docker build --target "$TARGET" --tag csi-node-agent .
      - name: Check that the agent and its backend start
        run: |
          docker run --rm --network none --read-only csi-node-agent --version
          docker run --rm --network none --read-only --entrypoint "$BACKEND" csi-node-agent --version
