import { counted, escapeText, quoteSome } from "../../format/text.ts";
import { ALLOWANCES, type Audit, audit as auditPath } from "../../ops/audit/audit.ts";
import type { Declaration } from "../../ops/audit/declarations.ts";
import type { Command, Report } from "../command.ts";
import { messageWithFlags } from "../flags.ts";
import { withLocalCopy } from "../local_copy.ts";
import { shortened, table } from "../text.ts";
import { coverageOf, DETACHED_OPTIONS, KEY_OPTIONS, ONLY_WEIGHTS_OPTION, trustOf } from "../trust.ts";

function declared(rows: readonly Declaration[], otherwise: string): string[] {
  return rows.length === 0
    ? [`  ${otherwise}`]
    : table(rows.map(({ path, source, value }) => [`  ${path}`, source, shortened(value)]));
}

function loadingLines({ loading }: Audit): string[] {
  const files = loading.filter(({ need }) => need !== "document");
  const documents = loading.length - files.length;
  const lines = table(files.map(({ path, need, detail }) => [`  ${path}`, need, detail]));
  return [
    ...files.flatMap(({ need, globals = [], globalsBeyond }, i) => [
      lines[i],
      ...need === "weights-only"
        ? []
        : globals.map((name) => `    ${globalsBeyond!.includes(name) ? "!" : " "} ${escapeText(name)}`),
    ]),
    ...documents > 0 ? [`  and ${counted(documents, "document")}: configuration, text or pictures`] : [],
  ];
}

/** `result` with the command's flags in the messages that it has from the library. */
function withFlags(result: Audit): Audit {
  const translate = (text: string): string => messageWithFlags(text, audit);
  const inDetail = <Row extends { detail: string }>(row: Row): Row => ({ ...row, detail: translate(row.detail) });
  return {
    ...result,
    loading: result.loading.map(inDetail),
    origin: result.origin.map((row) => row.status === "failed" ? { ...row, value: translate(row.value) } : row),
    numbers: { ...result.numbers, findings: result.numbers.findings.map(inDetail) },
    objections: result.objections.map(translate),
  };
}

function reportOf(result: Audit): Report {
  const { origin, numbers, licences, ignored, notes, objections } = result;
  const failed = objections.length > 0;
  const error = failed
    ? { code: "audit-failed", message: `The delivery does not meet the policy: ${objections.join("; ")}.` }
    : undefined;
  return {
    json: { ok: !failed, ...result, error },
    failed,
    lines: () => [
      "1. What must a loader do?",
      ...loadingLines(result),
      "",
      "2. Where is it from?",
      ...table(
        origin.map((
          { path, source, status, value },
        ) => [`  ${path}`, source, status, status === "failed" ? value : shortened(value)]),
      ),
      ...origin.some(({ status }) => status === "signed")
        ? []
        : ["  No signature was verified, so its origin is not known."],
      "",
      "3. Are the numbers usable?",
      ...table(numbers.findings.map(({ path, kind, detail }) => [`  ${path}`, kind, detail])),
      `  Read ${counted(numbers.tensors, "tensor")}${
        numbers.findings.length === 0 ? ", and found no NaN, infinity or all-zero one" : ""
      }.`,
      "",
      "4. What use is permitted?",
      ...declared(licences, "No licence is declared."),
      "",
      ...notes,
      ...ignored.length > 0 ? [`Did not examine ${quoteSome(ignored)}.`] : [],
      ...failed
        ? ["It does not meet the policy:", ...objections.map((line) => `  ${line}`)]
        : ["It meets the policy. That says nothing of how the model behaves."],
    ],
  };
}

export const audit: Command = {
  summary: "Say what loading a delivery takes, where it is from, whether its numbers are usable, and its licence",
  operands: ["INPUT"],
  options: {
    allow: { value: "KINDS", help: `do not fail on these, separated by commas: ${ALLOWANCES.join(", ")}` },
    key: {
      ...KEY_OPTIONS.key,
      help: "fail unless this public key has signed all that a loader could use, as verify does",
    },
    signature: DETACHED_OPTIONS.signature,
    ignore: { value: "PATTERN", help: "do not examine these files or folders; * is any text; may repeat" },
    ...ONLY_WEIGHTS_OPTION,
    dequantize: { help: "look at the values of quantized weights, and not at their codes" },
    "require-license": { help: "fail if no licence is declared" },
  },
  details: [
    "It exits with 1 unless weights were found, every file is tensor-data or a document, and the numbers are",
    "usable. What a loader must do with a file:",
    "",
    "  tensor-data   safetensors, GGUF, ONNX with built-in operators, or NumPy arrays without objects",
    "  weights-only  a checkpoint whose globals and opcodes PyTorch 2.13 accepts with weights_only=True",
    "  pickle        general object reconstruction; each global is listed, with ! if it is beyond weights_only",
    "  code          source or programs, auto_map in a configuration, TorchScript, custom operators of ONNX",
    "  unknown       it cannot be read to its end, is in a format that we do not read, or would run as a pickle",
    "  document      JSON, text, a picture, a recording, a SentencePiece model or a TensorBoard log",
    "",
    "The status of each hash and signature:",
    "",
    "  signed        the key that you gave with --key has signed it",
    "  intact        it matches the bytes, which says nothing of who made them",
    "  failed        it does not match, which fails the audit under any policy",
    "  unchecked     it is only present",
    "  computed      the audit has worked it out, for you to compare with a published one",
  ],
  examples: ["downloads/model/", "downloads/model/ --allow weights-only,unknown --require-license --json"],
  async run(args, job) {
    const allow = args.all("allow").flatMap((list) => list.split(","));
    const key = args.has("key") ? trustOf(args).key : undefined;
    const requireLicence = args.has("require-license");
    const options = { allow, requireLicence, key, dequantize: args.has("dequantize"), ...coverageOf(args) };
    return await withLocalCopy(
      { input: args.operands[0], wanted: /./, job },
      async (path) => reportOf(withFlags(await auditPath(path, { ...options, ...job() }))),
    );
  },
};
