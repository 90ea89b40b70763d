# A GitHub Actions workflow for a repository of recipes: copy it to .github/workflows/.
# The main branch fills the shared cache. Pull requests, and people's own machines, only read it.
name: models

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    env:
      QBUILD_REMOTE: ${{ vars.QBUILD_REMOTE }}  # Such as s3://models/qbuild
      QBUILD_REMOTE_READ_ONLY: ${{ github.event_name != 'push' }}
      AWS_REGION: ${{ vars.AWS_REGION }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The runtime's version is part of the cache key of calibrated steps and gates, so pin it.
      - run: pip install "$QBUILD_WHEEL" onnxruntime==1.32.0
        env:
          QBUILD_WHEEL: ${{ vars.QBUILD_WHEEL }}  # The address of a qbuild-onnx wheel
      - run: qbuild recipes --locked --manifest --report report.md
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
      - run: cat report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: models
          path: out
