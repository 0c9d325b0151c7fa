name: CI
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the upgrade test takes the released source from the history
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for PyTorch's CUDA build and the test images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - name: Test
        run: sudo env "PATH=$PATH" PYTHON=/usr/bin/python3 .ci/run
