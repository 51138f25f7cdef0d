import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import * as binding from "../../ffi/cuda.ts";
import { peer } from "../../tools/peers.ts";
import { MAPS, ROOT, run, scratch, succeed, TEST_RUNNER } from "../support.ts";
import { buildStandIn, compile } from "./support.ts";

for (const file of ["any_driver", "faults"]) {
  test(`tests/cuda/${file} passes on the stand-in driver, and leaks nothing`, { skip: !MAPS }, () => {
    using at = scratch();
    const { status, stdout, stderr } = run([...TEST_RUNNER, join(ROOT, `tests/cuda/${file}.test.ts`)], {
      env: buildStandIn(at()),
    });
    assert(status === 0 && !stderr.includes("stand-in: "), stdout + stderr);
  });
}

test("our symbol table and constants agree with cuda.h", () => {
  using at = scratch();
  const sizes = { i32: 4, u32: 4, usize: 8 };
  const lines = Object.entries(binding.CUDA_SYMBOLS).map(([name, { parameters }]) =>
    `static_assert(same(sizesOf(${name}), {${parameters.map((type) => sizes[type])}}) && is(TEXT(${
      name.replace("_v2", "")
    }), "${name}"));`
  );
  const constants = Object.entries(binding).filter(([, value]) => typeof value === "number");
  writeFileSync(
    at("check.cpp"),
    `#include <array>\n#include <cuda.h>\n#include <string_view>\n#define QUOTED(name) #name\n#define TEXT(name) QUOTED(name)
    template <class... P> constexpr std::array<int, 8> sizesOf(CUresult (*)(P...)) { return {sizeof(P)...}; }
    constexpr bool same(std::array<int, 8> a, std::array<int, 8> b) { return a == b; }
    constexpr bool is(std::string_view a, std::string_view b) { return a == b; }
    ${[...lines, ...constants.map(([name, value]) => `static_assert(${name} == ${value});`)].join("\n")}`,
  );
  compile("-std=c++20", "-fsyntax-only", at("check.cpp"));
});

test("NVIDIA's assembler accepts the example's PTX", () => {
  using at = scratch();
  succeed([peer("ptxas"), "--gpu-name", "sm_90", join(ROOT, "examples/row_sums.ptx"), "-o", at("kernel.cubin")]);
});
