# Copy to .github/workflows/. The runner needs a GPU, and a Python with torch and Triton.
name: Nightly kernels

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      first_night:
        description: Start a new history
        type: boolean
        default: false
      accept:
        description: Give a reason here to accept last night's regressions before the run
        type: string
        default: ""

permissions:
  contents: read
concurrency: nightly-kernels

jobs:
  nightly:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # for --bisect
      - name: Install the harness
        env:
          HARNESS: ${{ vars.HARNESS_SOURCE }} # the wheel, folder or git URL of the harness
        run: |
          pip list --format=freeze | grep -iE '^(torch|triton|numpy)[^=]*==' > "$RUNNER_TEMP/keep.txt"
          pip install --constraint "$RUNNER_TEMP/keep.txt" "${HARNESS:-.}"
      - name: Find the store
        env:
          STORE: ${{ vars.HARNESS_STORE }} # a folder outside the workspace that is kept between runs
        run: echo "STORE=${STORE:-$HOME/harness-store/$GITHUB_REPOSITORY}" >> "$GITHUB_ENV"
      - name: Accept
        if: inputs.accept
        env:
          REASON: ${{ inputs.accept }}
        run: harness accept --store "$STORE" --reason "$REASON"
      - name: Run
        id: run
        env:
          HISTORY: ${{ !inputs.first_night && '--require-history' || '' }}
        run: |
          rm -rf "$STORE/report"
          harness nightly --bisect --store "$STORE" ${HISTORY:+"$HISTORY"}
      # Until Run has started, the store holds the report of an earlier night.
      - name: Summary
        if: always() && steps.run.outcome != 'skipped'
        run: cat "$STORE/report/summary.md" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always() && steps.run.outcome != 'skipped'
        with:
          name: report
          path: ${{ env.STORE }}/report
