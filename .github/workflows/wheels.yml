# Builds the sdist, and from it a wheel for each system and Python. Each wheel must run every bundled example on the
# compiled engine. The files are kept as artifacts; nothing is published.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    needs: sdist
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, macos-15-intel, windows-latest]
    defaults:
      run:
        shell: bash
    env:
      CIBW_BUILD: cp311-* cp312-* cp313-*
      CIBW_SKIP: "*-musllinux_*"
      CIBW_ARCHS: auto64
      CIBW_ENVIRONMENT: FLEETFIT_REQUIRE_COMPILED=1 PYTHONUTF8=1
      CIBW_TEST_COMMAND: python {package}/.ci/try_install.py compiled --examples
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: sdist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install cibuildwheel==4.4.0
      - run: python -m cibuildwheel --output-dir wheelhouse fleetfit-*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error
