import assert from "node:assert/strict";
import { test } from "node:test";
import { Cursor, extentOf } from "../../src/formats/extent.ts";
import { encodeString, encodeValue } from "../../src/formats/gguf/value_writer.ts";
import { readValues } from "../../src/formats/gguf/values.ts";

test("a value is its type's ID and its data, and an array also has its items' type and count", () => {
  assert.deepEqual([...encodeValue({ type: "u32", value: 258 })], [4, 0, 0, 0, 2, 1, 0, 0]);
  assert.deepEqual([...encodeString("é")], [2, 0, 0, 0, 0, 0, 0, 0, 0xc3, 0xa9]);
  const array = encodeValue({ type: "i16", value: [-2, 1] });
  assert.deepEqual([...array], [9, 0, 0, 0, 3, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 254, 255, 1, 0]);
});

test("every type of value is read as it was written", () => {
  const samples = {
    u8: 255,
    i8: -128,
    u16: 65535,
    i16: -32768,
    u32: 2 ** 32 - 1,
    i32: -(2 ** 31),
    u64: 2n ** 64n - 1n,
    i64: -(2n ** 63n),
    f32: -1.5,
    f64: 0.1,
    bool: true,
    string: "\ufeff🦙",
  };
  for (const [type, sample] of Object.entries(samples)) {
    for (const value of [sample, [], Array(100).fill(sample)]) {
      const bytes = new Uint8Array([...encodeString("key"), ...encodeValue({ type, value })]);
      const cursor = new Cursor(extentOf(bytes));
      assert.deepEqual(readValues(cursor, 1), new Map([["key", { type, value }]]));
      assert.equal(cursor.position, bytes.length);
    }
  }
});
