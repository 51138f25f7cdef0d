// The panel of the chosen tensor.
import { formatSize, readPieces, withoutOptionAdvice } from "../../src/browser.ts";
import { Activity } from "./activity.ts";
import { button, byId, element } from "./dom.ts";
import type { Histogram } from "./histogram.ts";
import { Measurement } from "./measurement.ts";
import { clipped, counted, number, shapeText } from "./text.ts";
import { describe } from "./tree.ts";
import type { DownloadCost, TensorRow, ViewedModel } from "./viewed_model.ts";

/** A tensor's values, or the codes of a quantized weight that cannot be decoded. */
type Measured = "value" | "code";

/** Measures a local tensor at once. For one that must be downloaded, it gives the cost and waits to be asked. */
export function showDetails(model: ViewedModel, row: TensorRow): void {
  Activity.current?.stop();
  byId("chosen").replaceChildren(element("span", "", clipped(row.name, 2000)));
  byId("about").replaceChildren(...[describe(row), ...storageOf(row)].map((line) => element("span", "", line)));
  byId("details").hidden = false;

  const place = byId("values");
  const obstacle = row.weight?.obstacle;
  const measured = obstacle === undefined ? "value" : "code";
  const cost = model.costOf(row);
  const verb = cost ? "Download and measure" : "Measure";
  const ask = button(measured === "code" ? `${verb} its codes` : verb, () => measure(model, row, { measured, ask }));
  if (!cost && obstacle === undefined) return measure(model, row, { measured, ask });
  place.replaceChildren();
  if (obstacle !== undefined) {
    place.append(element("p", "failed", withoutOptionAdvice(`Its values cannot be shown: ${obstacle}.`)));
  }
  if (cost) place.append(element("p", "", `Measuring its ${measured}s downloads ${costText(cost)}.`));
  place.append(ask);
  if (cost) ask.focus({ preventScroll: true });
}

/** How a quantized weight, or a tensor that belongs to one, is stored. */
function storageOf({ name, stored, weight, isCompanion, owner }: TensorRow): string[] {
  if (isCompanion) {
    const whose = owner === undefined
      ? "a quantized weight that is not here"
      : `the quantized weight ${clipped(owner)}`;
    return [`It belongs to ${whose}, and holds no parameters.`];
  }
  if (!weight || weight.companions.length === 0) return [];
  const layer = name.slice(0, name.lastIndexOf(".") + 1);
  const companions = weight.companions.map((other) => other.startsWith(layer) ? other.slice(layer.length) : other);
  return [`Stored as ${stored!.dtype} ${shapeText(stored!.shape)}, with ${clipped(companions.join(", "))}.`];
}

function costText({ byteLength, isLowerBound }: DownloadCost): string {
  if (byteLength === Infinity) return "up to the whole file";
  const size = formatSize(byteLength);
  return isLowerBound ? `at least ${size}, and twice that if a checksum must be read first` : size;
}

/** `ask` is shown again if the measurement fails or is cancelled. */
function measure(model: ViewedModel, row: TensorRow, { measured, ask }: { measured: Measured; ask: Element }): void {
  const activity = new Activity(byId("values"), "Measuring");
  const { signal } = activity;
  if (document.activeElement === ask) byId("details").focus();
  activity.run(async () => {
    const { source, name } = measured === "code" ? model.codesOf(row) : await model.valuesOf(row, signal);
    const measurement = new Measurement();
    const onProgress = activity.showProgress.bind(activity);
    for await (const piece of readPieces(source, name, { signal, onProgress })) measurement.add(piece);
    return resultOf(measurement, measured === "value" && row.weight ? "dequantized value" : measured);
  }, () => [ask]);
}

/** `noun` is what to call one of the measured numbers. */
function resultOf({ statistics, min, max, first, histogram }: Measurement, noun: string): Node[] {
  const { count, mean, std, nans, infinities, zeros } = statistics;
  if (count === 0) return [element("p", "", "It has no values.")];
  const facts = {
    ...count > nans + infinities && { Min: min, Max: max, Mean: mean, Std: std },
    NaN: nans,
    Infinite: infinities,
    Zero: zeros,
  };
  const cells = Object.entries(facts).map(([label, value]) => {
    const isAlarming = /NaN|Infinite/.test(label) && value > 0;
    return element("div", isAlarming ? "failed" : "", element("dt", "", label), element("dd", "", number(value)));
  });
  const isCodes = noun === "code";
  const caveat = isCodes ? ", as stored. They are not the weight's values" : "";
  const start = first.map(number).join("; ") + (count > first.length ? "; …" : "");
  return [
    element("p", "", `Measured ${count === 1 ? "its" : "all"} ${counted(count, noun)}${caveat}.`),
    ...histogram.bins.length > 1 ? chartOf(histogram, [min, max]) : [],
    element("dl", cells.some(({ textContent }) => textContent.length > 17) ? "facts wide" : "facts", ...cells),
    element("p", "faint", `${isCodes ? "Codes" : "Values"}: ${start}`),
  ];
}

function chartOf({ bins, firstBin, width }: Histogram, [min, max]: readonly (number | bigint)[]): Node[] {
  const tallest = Math.max(...bins);
  const bars = bins.map((count, i) => {
    const bar = element("div", "");
    bar.title = `${counted(count, "value")} from ${number((firstBin + i) * width)}`;
    bar.style.height = count === 0 ? "0" : `max(2px, ${100 * count / tallest}%)`;
    return bar;
  });
  return [
    Object.assign(element("div", "bars", ...bars), { role: "img", ariaLabel: "Histogram" }),
    element("div", "axis faint", element("span", "", number(min)), element("span", "", number(max))),
  ];
}
