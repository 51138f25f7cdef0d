import assert from "node:assert/strict";
import { test } from "node:test";
import { save } from "../../mod.ts";
import { messageWithFlags, notesWithFlags } from "../../src/cli/flags.ts";
import { withoutOptionAdvice } from "../../src/format/option_mentions.ts";
import { quote } from "../../src/format/text.ts";
import { checkpoint, dict, tensor } from "../checkpoints.ts";
import { counting, ON_POSIX, succeed, workplace } from "../support.ts";

const USAGE = {
  options: {
    force: {},
    headers: {},
    "skip-unsupported": {},
    select: { value: "PATH" },
    like: { value: "MODEL_TYPE" },
    "group-size": { value: "N" },
    "block-shape": { value: "ROWS,COLUMNS" },
    keep: { value: "PATTERN" },
  },
};

test("both forms of an option become the command's flag", () => {
  for (
    const [option, flag] of [
      ["{ skipUnsupported: true }", "--skip-unsupported"],
      ["{ overwrite: true }", "--force"],
      ["{ headersOnly: true }", "--headers"],
      ['{ select: "a.b" }', "--select a.b"],
      ['{ select: "-a" }', "--select=-a"],
      ["{ groupSize: 64 }", "--group-size 64"],
      ["{ blockShape: [128, 64] }", "--block-shape 128,64"],
      ['{ keep: ["a","b"] }', "--keep a --keep b"],
      ["the option like", "--like"],
    ]
  ) {
    assert.equal(messageWithFlags(`It failed. Use ${option}. Or not.`, USAGE), `It failed. Use ${flag}. Or not.`);
    assert.deepEqual(notesWithFlags([`Use ${option}.`], USAGE), [`Use ${flag}.`]);
  }
});

test("advice that the command cannot follow is left out, and the cause of a failure never is", () => {
  for (const option of ["{ saturate: true }", "{ overwrite: false }", "the option headers", "the option constructor"]) {
    assert.equal(messageWithFlags(`It failed. Use ${option}. Or wait.`, USAGE), "It failed. Or wait.");
    assert.deepEqual(notesWithFlags([`Use ${option}.`, `Kept 1.5 GB. Use ${option}.`], USAGE), ["Kept 1.5 GB."]);
    assert.equal(messageWithFlags(`It needs ${option}.`, USAGE), `It needs ${option}.`);
  }
});

test("a page shows no option", () => {
  const text = 'Cannot open "a. b": no. Use { select: "x. y" }. Name it with the option like. Try again.';
  assert.equal(withoutOptionAdvice(new Error(text)), 'Cannot open "a. b": no. Try again.');
  assert.equal(withoutOptionAdvice("Use { skipUnsupported: true }."), "");
});

test("text from a file is never rewritten", () => {
  const hostile = ["{ overwrite: true }", 'a". Use the option like. "', "the option ranks\\", '{ select: "a" }'];
  for (const name of hostile) {
    const text = `It failed. See ${quote(name)} and ${quote(name)}.`;
    assert.equal(messageWithFlags(`${text} Use { overwrite: true }.`, USAGE), `${text} Use --force.`);
    assert.equal(withoutOptionAdvice(text), text);
    assert.deepEqual(notesWithFlags([`  ${name}  a row`], USAGE), [`  ${name}  a row`]);
  }
});

test("a suggested value reaches the command through a shell as it is", ON_POSIX, () => {
  for (const value of ["a b", "$(echo no)", "it's", 'a"b', "*", "`echo no`"]) {
    const [flags] = notesWithFlags([`{ select: ${quote(value)} }`], USAGE);
    assert.equal(succeed(["sh", "-c", `printf '%s|' ${flags}`]), `--select|${value}|`);
  }
});

test("the command names flags in errors and in notes, as text and as JSON", async () => {
  using at = workplace();
  const name = "{ replace: true }";
  await save(at("a.safetensors"), { [name]: counting("F32", [2]) });
  const merge = "merge a.safetensors a.safetensors -o b.safetensors";
  for (const message of [at.cli(merge, 1), at.json(merge, 1).error.message]) {
    assert.match(message, /tensor "\{ replace: true \}" is in both .* use --replace\. .* use --axis\./);
  }
  await save(at("m.safetensors"), {
    "layers.0.a.weight": counting("F32", [8, 128]),
    "layers.0.b.weight": counting("F32", [8, 64]),
  });
  const quantize = "quantize m.safetensors --scheme W4A16 --force -o q.safetensors";
  for (const notes of [at.cli(quantize), at.json(quantize).notes.join("\n")]) {
    assert.match(notes, /\. --group-size 64 fits those widths/);
  }
});

test("an adapter that cannot be opened gets no advice that is for the base", async () => {
  using at = workplace();
  await save(at("base.safetensors"), { w: counting("F32", [2]) });
  at.put({ "twice.pt": checkpoint(dict({ "a.b": tensor(), a: dict({ b: tensor() }) })) });
  assert.match(at.cli("merge twice.pt -o out/", 1), /give the name "a\.b".*--select/);
  assert.match(at.cli("merge base.safetensors --lora twice.pt -o out/", 1), /give the name "a\.b"\. \[/);
});
