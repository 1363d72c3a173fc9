# Builds, audits and installs every wheel. A version tag also attaches them to a GitHub release.
# Nothing goes to PyPI, where the name belongs to the original project.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  front:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.manifest.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - id: manifest
        run: echo "matrix=$(python packaging/matrix.py)" >> "$GITHUB_OUTPUT"
      - run: python packaging/build_wheels.py front
      - name: The tag names the version
        if: github.ref_type == 'tag'
        run: ls "dist/comfy_kitchen-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: front
          path: dist/

  plugin:
    name: ${{ matrix.variant }} for ${{ matrix.system }}
    needs: front
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.front.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    env:
      VARIANT: ${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Make room for the ROCm image
        if: matrix.platform == 'hip'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Keep the toolchain where the container mounts it
        if: runner.os == 'Linux'
        run: echo COMFY_KITCHEN_TOOLCHAINS=/tmp/toolchains >> "$GITHUB_ENV"
      - if: matrix.platform == 'cuda'
        uses: mamba-org/setup-micromamba@v2
      - name: Fetch the CUDA toolkit
        if: matrix.platform == 'cuda'
        run: python packaging/toolchains.py "$VARIANT" >> "$GITHUB_ENV"
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - run: python -m pip install "cibuildwheel==4.*"
      # Not under bash, whose link.exe would hide MSVC's.
      - name: Build, repair and audit
        shell: pwsh
        run: cibuildwheel --config-file packaging/cibuildwheel.toml --output-dir dist "packaging/$env:VARIANT"
        env:
          CIBW_MANYLINUX_X86_64_IMAGE: ${{ matrix.image }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.variant }}-${{ matrix.system }}
          path: dist/

  install:
    name: Install ${{ matrix.variant }} on ${{ matrix.system }}
    needs: [front, plugin]
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.front.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    env:
      VARIANT: ${{ matrix.variant }}
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v5
        with:
          pattern: "{front,${{ matrix.variant }}-${{ matrix.system }}}"
          merge-multiple: true
          path: dist
      - name: Install torch, whose default build is for CUDA 12 up to 2.10
        run: python -m pip install "$TORCH" numpy pefile pyelftools
        env:
          TORCH: ${{ matrix.variant == 'cu12' && 'torch==2.10.0' || 'torch' }}
      - run: python -m pip install --no-index --find-links dist "comfy-kitchen[$VARIANT,audit]"
      - run: comfy-kitchen audit dist/comfy_kitchen_"$VARIANT"-*.whl
      - if: matrix.platform == 'cuda'
        run: comfy-kitchen doctor
      - name: Install the runtime, which that torch does not bring on Arm
        if: matrix.variant == 'cu12' && matrix.system == 'linux-aarch64'
        run: python -m pip install nvidia-cuda-runtime-cu12
      - name: Load the module
        if: matrix.platform == 'cuda'
        run: python -c "import torch, comfy_kitchen_$VARIANT._C"

  release:
    if: github.ref_type == 'tag'
    needs: install
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
          path: dist
      - run: cd dist && sha256sum -- *.whl *.tar.gz > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
