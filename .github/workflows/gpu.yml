name: GPU tests and benchmarks
on: workflow_dispatch
permissions:
  contents: read
jobs:
  gpu:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: python$(cat .python-version) -m venv .venv && .venv/bin/pip install --editable ".[dev]"
      - run: PATH="$PWD/.venv/bin:$PATH" OUT=figures bash .ci/gpu
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: figures
          path: figures
