import { escapeText } from "../../../mod.ts";
import { ALLOWANCES, type Audit, audit as auditPath, type Declaration } from "../../ops/mod.ts";
import type { Command } from "../command.ts";
import { counted, shortened, table } from "../text.ts";

function declared(rows: readonly Declaration[], otherwise: string): string[] {
  return rows.length === 0
    ? [`  ${otherwise}`]
    : table(rows.map(({ path, source, value }) => [`  ${path}`, source, shortened(value)]));
}

function loadingLines({ loading }: Audit): string[] {
  const files = loading.filter(({ need }) => need !== "document"), documents = loading.length - files.length;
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

export const audit: Command = {
  summary: "Say what loading a delivery takes, where it is from, whether its numbers are usable, and its licence",
  operands: ["INPUT"],
  options: {
    allow: { value: "KINDS", help: `do not fail on these, separated by commas: ${ALLOWANCES.join(", ")}` },
    "require-license": { help: "fail if no licence is declared" },
  },
  examples: ["downloads/model/", "downloads/model/ --allow weights-only,unknown --require-license --json"],
  async run(args, job) {
    const allow = args.all("allow").flatMap((list) => list.split(","));
    const result = await auditPath(args.operands[0], { allow, requireLicence: args.has("require-license"), ...job() });
    const { origin, numbers, licences, objections } = result, failed = objections.length > 0;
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
        "2. Where is it from? (present, not verified)",
        ...declared(origin, "No hash or signature is present."),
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
        ...failed
          ? ["It does not meet the policy:", ...objections.map((line) => `  ${line}`)]
          : ["It meets the policy. That says nothing of how the model behaves."],
      ],
    };
  },
};
