# A tag such as v0.1.0 publishes to JSR, and attaches the executables and the npm package to a release.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with: { node-version: 24 }
      - uses: mamba-org/setup-micromamba@v2
      - name: The tag is the version
        run: for file in deno.json package.json; do test "v$(jq -r .version "$file")" = "$GITHUB_REF_NAME"; done
      - run: .ci/run
        env:
          CHROMIUM: /usr/bin/google-chrome

  build:
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with: { node-version: 24 }
      - run: npm ci
      - name: Build
        run: |
          mkdir release
          npm pack --pack-destination release
          for target in linux-x64 linux-arm64 linux-x64-musl darwin-arm64 darwin-x64 windows-x64; do
            npx deno task compile --target "bun-$target" --outfile "release/tensorfile-$target"
          done
          cd release && sha256sum -- * > ../SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md release/* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with: { node-version: 24 }
      - run: npm ci
      - run: npx deno publish
