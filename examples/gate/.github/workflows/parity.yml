# Set the repository variable GRAPHKILN to graphkiln's git URL, with the commit that you trust: git+https://...@COMMIT
name: parity
on: [push, pull_request]
permissions:
  contents: read
env:
  GRAPHKILN: ${{ vars.GRAPHKILN }}

jobs:
  cpu:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install "graphkiln[train] @ $GRAPHKILN" pytest
      - run: graphkiln export checkpoint --data code.alist --out bundles/decoder.kiln
      - run: pytest --junitxml reports/cpu.xml
      - run: graphkiln evaluate bundles/decoder.kiln --set snr_db=4 --set burst=0 --max bit_error_rate=0.06
      # A pull request must not change the model for the worse. The summary shows on its page of checks.
      - if: github.event_name == 'pull_request'
        uses: actions/checkout@v4
        with: {ref: "${{ github.event.pull_request.base.sha }}", path: released}
      - if: github.event_name == 'pull_request'
        run: graphkiln export released/checkpoint --data released/code.alist --out released/decoder.kiln
      - if: github.event_name == 'pull_request'
        run: graphkiln compare released/decoder.kiln bundles/decoder.kiln --data released/code.alist --report reports/compare.md --report reports/compare.html
      - if: always() && hashFiles('reports/compare.md')
        run: cat reports/compare.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with: {name: bundles, path: bundles}
      - uses: actions/upload-artifact@v4
        if: always()
        with: {name: cpu-reports, path: reports}

  # Nothing in this file protects your machine: a fork's pull request runs its own copy, and can remove the `if`.
  # GitHub's settings do. Before you attach a runner, keep the repository private, turn off "Run workflows from fork
  # pull requests", and limit the runner to this repository. Anyone who may push can still run code on it.
  # graphkiln's docs/gate.md has the rest, under "Protect a GPU runner".
  gpu:
    needs: cpu
    if: github.event_name == 'push'  # It only saves GPU time.
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - uses: actions/download-artifact@v4
        with: {name: bundles, path: bundles}
      - run: pip install "graphkiln[tensorrt] @ $GRAPHKILN"
      - run: graphkiln build bundles/decoder.kiln --backend tensorrt
      - run: graphkiln verify bundles/decoder.kiln --require tensorrt --report reports/gpu.xml --report reports/gpu.html --save-inputs reports
      - uses: actions/upload-artifact@v4
        if: always()
        with: {name: gpu-reports, path: reports}
