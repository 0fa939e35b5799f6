# Copy to .github/workflows/. The runner needs a card, and a Python with torch and Triton.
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
        description: To accept last night's regressions first, the reason
        type: string
        default: ""

permissions:
  contents: read
concurrency: nightly-kernels

jobs:
  nightly:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
      - name: Install the harness
        env:
          HARNESS: ${{ vars.HARNESS_SOURCE }} # its wheel, folder or git URL
        run: pip install "${HARNESS:-.}"
      - uses: actions/cache/restore@v4
        with:
          path: results
          key: harness-store-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: harness-store-
      - name: Accept
        if: inputs.accept
        env:
          REASON: ${{ inputs.accept }}
        run: harness accept --reason "$REASON"
      - name: Run
        env:
          HISTORY: ${{ !inputs.first_night && '--require-history' || '' }}
        run: |
          rm -rf results/report
          harness nightly ${HISTORY:+"$HISTORY"}
      # A night with a regression is history too, so the store is saved whatever the verdict.
      - uses: actions/cache/save@v4
        if: always() && hashFiles('results/*/run.json')
        with:
          path: results
          key: harness-store-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always() && hashFiles('results/report/summary.md')
        run: cat results/report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: results/report
