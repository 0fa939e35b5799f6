# Copy to .github/workflows/. It finds the results that a change made wrong. It does not measure speed.
name: Kernels in the interpreter

on: pull_request

permissions:
  contents: read

jobs:
  kernels:
    runs-on: ubuntu-latest
    env:
      KERNELS: ops # your kernels' file or folder
    steps:
      - uses: actions/checkout@v6
        with:
          path: head
      - uses: actions/checkout@v6
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the harness
        env:
          HARNESS: ${{ vars.HARNESS_SOURCE }} # the wheel, folder or git URL of the harness
        run: pip install "${HARNESS:-./head}" torch==2.13.0 triton==3.7.1
      - working-directory: head
        run: harness run --impl "./$KERNELS" --against "../base/$KERNELS" --vendor cpu
      - if: always() && hashFiles('head/results/report/summary.md')
        run: cat head/results/report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report
          path: head/results/report
