name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  image:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build the image, and check that its programs start
        run: |
          docker build --tag csi-node-agent \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .
          for program in csi-node-agent mount-s3; do
            docker run --rm --network none --read-only --entrypoint "$program" csi-node-agent --version
          done
          docker save --output "$RUNNER_TEMP/$RUNNER_ARCH.tar" csi-node-agent
      - uses: actions/upload-artifact@v7
        with:
          name: image-${{ runner.arch }}
          path: ${{ runner.temp }}/${{ runner.arch }}.tar
          retention-days: 3

  publish:
    needs: [test, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write  # The release and its files.
      packages: write
      id-token: write  # cosign signs as this workflow.
    env:
      REGISTRY: ghcr.io
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          pattern: image-*
          merge-multiple: true
          path: ${{ runner.temp }}/images
      # crane, helm and cosign all read Docker's login.
      - run: docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - run: >-
          hack/release "$GITHUB_REF_NAME" "$REGISTRY/$GITHUB_REPOSITORY_OWNER"
          "$RUNNER_TEMP/images" "$RUNNER_TEMP/files"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "$RUNNER_TEMP"/files/*
        env:
          GH_TOKEN: ${{ github.token }}
