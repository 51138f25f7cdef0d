// Finds which layers of a type load in which scheme, by quantizing its samples and handing them to a loader.
import { cpSync, rmSync } from "node:fs";
import { open, save, TensorfileError } from "../../mod.ts";
import { Architecture } from "../../src/architectures/architecture.ts";
import { type LayerKind, type LoadTrials, type ModelTypeRow, templateOf } from "../../src/architectures/row.ts";
import { Fault } from "../../src/format/errors.ts";
import { decodedInputOf } from "../../src/compute/derive.ts";
import { saveModel } from "../../src/ops/mod.ts";
import { groupOf, planByTable } from "../../src/compute/quantize/by_table.ts";
import type { Loader, QuantizePlan, QuantizeRequest } from "../../src/compute/quantize/plan.ts";
import { quantizeByPlan } from "../../src/compute/quantize/quantize.ts";
import { LOADER_SCHEMES, type SchemeName, SCHEMES } from "../../src/compute/quantize/schemes.ts";
import { exactValuesOf } from "../../src/compute/quantize/tensors.ts";
import { contentsOf, ModelSource } from "../../src/model/model_source.ts";
import { restackParts } from "../../src/write/folder/loader_fit.ts";
import type { Python } from "./python.ts";

const TRIED_KINDS: readonly LayerKind[] = ["linear", "router", "tower", "outer", "experts"];
/** A layer that fails in the simpler scheme, which stores the same kind of tensors, is not tried again. */
const SIMPLER_SCHEMES: Partial<Record<SchemeName, SchemeName>> = {
  FP8_BLOCK: "FP8_DYNAMIC",
  NVFP4A16: "W4A16",
  MXFP4A16: "W4A16",
};

/** One type in one loader. */
export interface TrialSetup {
  readonly type: string;
  readonly row: ModelTypeRow;
  readonly loader: Loader;
  readonly python: Python;
  /** Called with the reason for each failed trial. */
  log(message: string): void;
}

/** What the samples have shown for one scheme, by template. */
interface Outcome {
  readonly loaded: Set<string>;
  readonly failed: Set<string>;
  /** Whether a weight that is joined or split on load must be quantized. */
  isStrict?: boolean;
}

/** Tries every scheme on the unquantized `folders`. */
export async function runTrials(
  subject: TrialSetup,
  folders: readonly string[],
): Promise<{ trials: LoadTrials; strictSchemes: string[] }> {
  const exceptions = new Map<SchemeName, string[]>();
  const strictSchemes: string[] = [];
  const outcomes = new Map<SchemeName | undefined, Outcome>();
  for (const name of LOADER_SCHEMES) {
    const hopeless = outcomes.get(SIMPLER_SCHEMES[name])?.failed.difference(new Set(subject.row.experts));
    const outcome: Outcome = { loaded: new Set(), failed: new Set(hopeless) };
    outcomes.set(name, outcome);
    for (const folder of folders) await new Sample(subject, folder, name).tryAll(outcome);
    const fit = outcome.loaded.difference(outcome.failed);
    if (fit.size === 0) continue;
    // A layer that no sample had counts as failed in transformers. In vLLM, only an observed failure counts.
    const all = TRIED_KINDS.flatMap((kind) => subject.row[kind]);
    const isUnseen = (template: string): boolean =>
      subject.loader === "transformers" || subject.row.experts.includes(template);
    exceptions.set(name, all.filter((each) => outcome.failed.has(each) || (!fit.has(each) && isUnseen(each))));
    if (outcome.isStrict) strictSchemes.push(name);
  }
  const alike = Map.groupBy(exceptions.keys(), (name) => String(exceptions.get(name)));
  const trials = Object.fromEntries(
    Array.from(alike.values(), (names) => [names.join(" "), exceptions.get(names[0])!]),
  );
  return { trials, strictSchemes };
}

/** One folder in one scheme. */
class Sample {
  readonly #subject: TrialSetup;
  readonly #folder: string;
  readonly #name: SchemeName;
  readonly #architecture: Architecture;
  readonly #verdicts = new Map<string, boolean>();

  constructor(subject: TrialSetup, folder: string, name: SchemeName) {
    this.#subject = subject;
    this.#folder = folder;
    this.#name = name;
    const everything = { [name]: [] };
    const hopeful = { ...subject.row, transformers: everything, vllm: everything, strictSchemes: [] };
    this.#architecture = new Architecture(subject.type, hopeful);
  }

  /** Quantizes all layers that have not failed yet. If the result does not load, it bisects to find those at fault. */
  async tryAll(outcome: Outcome): Promise<void> {
    const { row, loader } = this.#subject;
    const { groups, converted } = this.#groups();
    const untried = groups.filter((group) => !group.some((template) => outcome.failed.has(template)));
    const { bound = [], usual = [], optional = [] } = Object.groupBy(untried, ([template]) => {
      if (converted.has(template) || row.experts.includes(template)) return "bound";
      return row.linear.includes(template) ? "usual" : "optional";
    });
    let fit = untried;
    if (!await this.#loads(fit)) {
      // Some schemes load only if the converted weights are quantized, so those go along with every other trial.
      fit = await this.#loads(bound) ? bound : [];
      fit = [...fit, ...await this.#fitAmong(usual, fit)];
      // A scheme counts as failed if it loads with none of the layers that are quantized by default.
      if (fit.length > 0) fit = [...fit, ...await this.#fitAmong(optional, fit)];
      if (!await this.#loads(fit)) fit = [];
    }
    const suspects = fit.length === 0 && converted.size > 0 ? bound : untried;
    for (const template of fit.flat()) outcome.loaded.add(template);
    for (const template of suspects.filter((group) => !fit.includes(group)).flat()) outcome.failed.add(template);
    if (loader === "transformers" && converted.size > 0) {
      outcome.isStrict ||= !await this.#loads(fit.filter(([template]) => !converted.has(template)));
    }
  }

  async #fitAmong(groups: string[][], base: string[][]): Promise<string[][]> {
    if (groups.length === 0 || await this.#loads([...base, ...groups])) return groups;
    if (groups.length === 1) return [];
    const half = groups.length >> 1;
    return [...await this.#fitAmong(groups.slice(0, half), base), ...await this.#fitAmong(groups.slice(half), base)];
  }

  #request(templates?: ReadonlySet<string>): QuantizeRequest {
    const preset = SCHEMES[this.#name];
    const isOfTrial = (name: string): boolean => templates?.has(this.#architecture.find(name).template) ?? true;
    return {
      name: this.#name,
      // A small group lets narrow layers take part.
      scheme: preset.hasGroupOption ? { ...preset, group: this.#subject.loader === "vllm" ? 32 : 16 } : preset,
      loader: this.#subject.loader,
      include: isOfTrial,
      keep: (name) => !isOfTrial(name),
    };
  }

  #plan(model: ModelSource, request: QuantizeRequest): QuantizePlan {
    return planByTable(exactValuesOf(decodedInputOf(model)), this.#architecture, request);
  }

  /** The templates that can be quantized here, as the groups that must go together, and those that are converted on load. */
  #groups(): { groups: string[][]; converted: Set<string> } {
    using model = open(this.#folder, { mmap: false });
    const request = this.#request();
    const loaded = [...model.keys()].map((name) => this.#architecture.find(name));
    const templateFor = (name: string): string => this.#architecture.find(name).template;
    const tied = new Set(Object.entries(this.#subject.row.ties).flat().map(templateOf));
    // A tied model stores only one of the two, which may be a linear layer.
    const isTied = loaded.filter(({ template }) => tied.has(template)).length < 2;
    const chosen = this.#plan(model, request).chosen.filter(({ name }) => !(isTied && tied.has(templateFor(name))));
    const groups = Map.groupBy(chosen, ({ name }) => templateOf(groupOf(name, this.#architecture, request)));
    return {
      groups: Array.from(groups.values(), (some) => [...new Set(some.map(({ name }) => templateFor(name)))]),
      converted: new Set(loaded.filter(({ isConverted }) => isConverted).map(({ template }) => template)),
    };
  }

  async #loads(groups: string[][]): Promise<boolean> {
    if (groups.length === 0) return false;
    const key = String(groups.flat().sort());
    if (this.#verdicts.has(key)) return this.#verdicts.get(key)!;
    const fault = await this.#faultOf(new Set(groups.flat())).catch((error) =>
      error instanceof Fault || error instanceof TensorfileError ? error.message : Promise.reject(error)
    );
    if (fault) this.#subject.log(`${fault} (${this.#name})`);
    this.#verdicts.set(key, fault === undefined);
    return fault === undefined;
  }

  async #faultOf(templates: ReadonlySet<string>): Promise<string | undefined> {
    const { python, loader } = this.#subject;
    const quantized = `${this.#folder}-quantized/`;
    const decoded = `${this.#folder}-decoded/`;
    for (const folder of [quantized, decoded]) rmSync(folder, { recursive: true, force: true });
    using model = open(this.#folder, { mmap: false });
    const request = { ...this.#request(templates), job: {} };
    await saveModel(quantized, await quantizeByPlan(decodedInputOf(model), this.#plan(model, request), request));
    if (loader === "vllm") return await python.faultOf("check_in_vllm", quantized);

    // `saveModel` would stack the experts by the table, which this trial is to replace.
    using codes = open(quantized, { mmap: false });
    const { catalog, parts } = contentsOf(codes.select({ dequantize: true }));
    await save(`${decoded}model.safetensors`, new ModelSource(catalog, restackParts(parts, this.#architecture)));
    cpSync(`${this.#folder}/config.json`, `${decoded}config.json`);
    const roundsActivations = request.scheme.config?.activations !== undefined;
    return await python.faultOf("check_in_transformers", this.#folder, quantized, decoded, roundsActivations);
  }
}
