name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu --constraint constraints.txt torch
      - name: Install the DICOM test oracles
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends dcmtk dicom3tools orthanc orthanc-dicomweb plastimatch
      - run: .ci/run

  containers:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - name: Check each node's own file
        run: |
          docker compose --file deploy/source.yml --profile '*' config --quiet
          docker compose --file deploy/target.yml --profile '*' config --quiet
      - name: Run the demo
        run: |
          docker compose up --build --detach
          test "$(docker wait "$(docker compose ps --all --quiet target)")" = 0
      - name: Run the self-test, and write to the working directory
        run: |
          docker compose run --rm --no-deps target-init 'segbridge doctor && segbridge phantoms data && segbridge check data'
      - if: always()
        run: docker compose logs
