# A GitHub Actions workflow for a repository of recipes: copy it to .github/workflows/.
# The main branch fills the shared cache, and uploads to the hub. Pull requests, and people's own machines, only read the cache.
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
      - run: pip install "$QBUILD_WHEEL" onnxruntime==1.32.0 huggingface_hub
        env:
          QBUILD_WHEEL: ${{ vars.QBUILD_WHEEL }}  # The address of a qbuild-onnx wheel
      - run: qbuild recipes --locked --manifest --model-card --report report.md
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
      - run: cat report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: models
          path: out
      # Each recipe has a folder of its own in `out`, and becomes one repository.
      - run: hf upload "$HF_REPOSITORY" "out/$RECIPE" .
        if: github.event_name == 'push'
        env:
          HF_REPOSITORY: ${{ vars.HF_REPOSITORY }}  # Such as OWNER/all-MiniLM-L6-v2-ONNX
          RECIPE: minilm
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
