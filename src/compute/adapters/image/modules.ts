// Reads an image adapter without regard to its base: which component each module is in, and with what scale.

import { isAdapter, PEFT_CONFIG, PEFT_PREFIX } from "../../../architectures/adapters.ts";
import {
  ADAPTER_PREFIXES,
  DIFFUSERS_SETTINGS_KEY,
  isPeftFactor,
  WRAPPERS,
} from "../../../architectures/image_adapters.ts";
import { Fault } from "../../../format/errors.ts";
import { membersOf, parsePythonJson } from "../../../format/json.ts";
import type { Unresolved } from "../../../listing/part.ts";
import { contentsOf, type ModelSource, tensorsOf } from "../../../model/model_source.ts";
import { adapterFault } from "../change.ts";
import { type CheckedScales, checkedScalesOf } from "../peft.ts";
import { splitPrefix } from "./components.ts";
import { groupByModule, type ModuleUpdate, updatesOf } from "./updates.ts";

/** A module that an adapter changes. */
export interface AdaptedModule {
  /** The component that its prefix stands for, if it has one. */
  readonly component: string | undefined;
  /** Its name inside that component. */
  readonly name: string;
  /** Its name with the prefix. */
  readonly fullName: string;
  readonly updates: readonly ModuleUpdate[];
  /** Whether it has PEFT's factors and nothing says their scale, which is then 1 by the custom of image models. */
  readonly lacksScale: boolean;
}

/** The fault for PEFT's factors whose scale is not known. */
export function lostScaleFault(): Fault {
  return new Fault("unsupported-job", `it needs its ${PEFT_CONFIG} beside it, which has its scale.`);
}

/**
 * The modules of `adapter`, and the names of its tensors whose kind is unknown. `settings` are those of a PEFT
 * configuration beside it. Throws a `Fault`.
 */
export async function adaptedModulesOf(
  adapter: ModelSource,
  settings: ReadonlyMap<string, unknown>,
): Promise<{ modules: AdaptedModule[]; unknown: string[] }> {
  const tensors = new Map<string, Unresolved>(contentsOf(adapter).parts);
  const { modules: groups, others } = groupByModule(tensors);
  if (groups.size === 0 && settings.size === 0 && !isAdapter(others)) {
    throw new Fault("unsupported-job", "it is no adapter, since none of its tensors is a factor or a difference.");
  }
  const alphas = await tensorsOf(adapter, { names: (name) => name.endsWith(".alpha") }).read();
  const scalesByComponent = scalesIn(adapter.metadata[DIFFUSERS_SETTINGS_KEY]);
  const ownScales = settings.size > 0 ? checkedScalesOf(settings) : scalesByComponent.get(undefined);
  const scalesOf = (component: string | undefined) => scalesByComponent.get(component) ?? ownScales;

  const modules = Array.from(groups, ([module, group]): AdaptedModule => {
    const names = namesOf(module);
    const scales = scalesOf(names.component);
    const alpha = group.get("alpha");
    const [{ from }] = group.values();
    const isSavedByPeft = from.startsWith(PEFT_PREFIX);
    if (!alpha && !scales && isSavedByPeft) throw lostScaleFault();
    // PEFT adds no component to a name, so what looks like one is part of the name that its patterns are for.
    const configuredName = isSavedByPeft ? names.fullName : names.name;
    const updates = updatesOf(group, (rank) => {
      if (!alpha) return scales ? scales(configuredName, { from, rank, isDora: group.has("magnitude") }) : 1;
      const { data } = alphas.get(alpha.from)!.to("F64");
      if (data.length !== 1 || !Number.isFinite(data[0])) throw adapterFault(alpha.from, "is not one finite number");
      return data[0] / rank;
    });
    return {
      ...names,
      updates,
      lacksScale: !alpha && !scales && group.values().some(({ from }) => isPeftFactor(from)),
    };
  });

  // PEFT saves the biases and the modules that it has trained in full under their own names.
  const unknown: string[] = [];
  for (const from of others) {
    const [, module, parameter] = /^(.*)\.(weight|bias)$/s.exec(from) ?? [];
    const names = module === undefined ? undefined : namesOf(module);
    if (names && scalesOf(names.component)) {
      const update = { from, parameter: parameter as "weight" | "bias", replacement: tensors.get(from)! };
      modules.push({ ...names, updates: [update], lacksScale: false });
    } else if (isPeftFactor(from)) throw lostScaleFault();
    else unknown.push(from);
  }
  return { modules, unknown };
}

function namesOf(module: string): Pick<AdaptedModule, "component" | "name" | "fullName"> {
  const fullName = `${module}.`.replace(WRAPPERS, "").slice(0, -1);
  const { component, rest } = splitPrefix(fullName, ADAPTER_PREFIXES);
  return { component, name: rest, fullName };
}

/** The scales for each component, from the settings that diffusers puts in the metadata. */
function scalesIn(text: string | undefined): Map<string | undefined, CheckedScales> {
  if (text === undefined) return new Map();
  let members: Map<string, unknown>;
  try {
    members = membersOf(parsePythonJson(text));
  } catch {
    throw new Fault("unsupported-job", `its ${DIFFUSERS_SETTINGS_KEY}, which has its scale, is not JSON.`);
  }
  const entries = Array.from(members, ([key, value]) => ({ ...splitPrefix(key, ADAPTER_PREFIXES), value }));
  const groups = Map.groupBy(entries, ({ component }) => component);
  return new Map(Array.from(groups, ([component, group]) => {
    return [component, checkedScalesOf(new Map(group.map(({ rest, value }) => [rest, value])))];
  }));
}
