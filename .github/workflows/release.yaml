name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/ci.yaml
  publish:
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Check that the tag is the package's version
        run: grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" worker/rankwise/__init__.py
      - name: Log in
        run: |
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - name: Publish the images
        run: make images push ENGINE=docker
      - name: Publish the chart
        run: |
          sed -i "s|repository: localhost/rankwise/|repository: $REGISTRY/|" charts/rankwise/values.yaml
          helm package charts/rankwise --destination dist
          helm push dist/rankwise-*.tgz "oci://$REGISTRY/charts"
          git checkout charts
      - name: Publish the wheel
        run: |
          pipx run build
          gh release create "$GITHUB_REF_NAME" dist/* crds/*.yaml --generate-notes
