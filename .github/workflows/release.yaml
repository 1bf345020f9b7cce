# Needs the repository variable IMAGE (REGISTRY/OWNER/lorafleet), and the secrets REGISTRY_USER and
# REGISTRY_PASSWORD. The chart goes to REGISTRY/OWNER/charts, and the wheels to the GitHub release.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  version:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: The tag is the project's version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml

  images:
    needs: version
    runs-on: ubuntu-latest
    env:
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Make room for the CUDA image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Log in
        env:
          LOGIN: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          for tool in docker "helm registry"; do
            printenv PASSWORD | $tool login "${IMAGE%%/*}" --username "$LOGIN" --password-stdin
          done
      - run: make image
      - name: Publish the chart
        run: |
          yq --inplace '.image.repository = strenv(IMAGE)' charts/lorafleet/values.yaml
          helm package charts/lorafleet --destination dist
          helm push dist/lorafleet-*.tgz "oci://${IMAGE%/*}/charts"

  wheels:
    needs: version
    strategy:
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install cibuildwheel && cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp311-*
          CIBW_SKIP: "*musllinux*"
          CIBW_ARCHS: native
      - name: The native kernels are in it
        run: unzip -l dist/*.whl | grep _portable
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*.whl

  publish:
    needs: [images, wheels]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
