name: PyTorch versions
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  nccl:
    # A job for each, since a CUDA build takes about 6 GB. The same as TORCH_VERSIONS in the Makefile.
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.6.0", "2.9.0", "2.14.1"]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Make room for PyTorch's CUDA builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - name: Test
        run: make test-versions TORCH_VERSIONS=${{ matrix.torch }} PYTHON=/usr/bin/python3
