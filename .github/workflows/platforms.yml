# The tests on real Windows, macOS and arm64. This workflow has not been run yet.
name: Platforms
on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
permissions:
  contents: read
defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15, ubuntu-24.04-arm]
        runtime: [deno, bun, node-24, node-26, executable]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: ${{ matrix.runtime == 'node-26' && 26 || 24 }}
      - run: npm ci
      - name: Test
        env:
          RUNTIME: ${{ matrix.runtime }}
        run: |
          slow=(./tests/slow/{writers,gates,signing_cli,remote_faults}.test.ts)
          all=(./tests/{format,tensor,engine,model,readers,io,integrity,ops,cli}/*.test.ts "${slow[@]}")
          case "$RUNTIME" in
            deno) npx deno test -A --no-check "${all[@]}" ;;
            bun) npx bun test --timeout 300000 "${all[@]}" ;;
            node-*) node --test "${all[@]}" ;;
            executable)
              npx deno task compile
              TENSORFILE="$GITHUB_WORKSPACE/dist/tensorfile" npx bun test --timeout 300000 ./tests/cli/ "${slow[@]}"
              ;;
          esac
