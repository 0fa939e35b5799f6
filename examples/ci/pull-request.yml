# Copy to .github/workflows/. The runner needs a GPU, and a Python with torch and Triton.
# It runs the pull request's code, so do not let strangers' pull requests reach it.
name: Kernels

on: pull_request

permissions:
  contents: read

jobs:
  kernels:
    runs-on: [self-hosted, linux]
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
      - name: Install the harness
        env:
          HARNESS: ${{ vars.HARNESS_SOURCE }} # the wheel, folder or git URL of the harness
        run: |
          pip list --format=freeze | grep -iE '^(torch|triton|numpy)[^=]*==' > "$RUNNER_TEMP/keep.txt"
          pip install --constraint "$RUNNER_TEMP/keep.txt" "${HARNESS:-./head}"
      - working-directory: head
        run: harness run --impl "./$KERNELS" --against "../base/$KERNELS"
      - if: always() && hashFiles('head/results/report/summary.md')
        run: cat head/results/report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report
          path: head/results/report
