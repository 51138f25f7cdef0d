// The panel of the chosen tensor.
import { readPieces } from "../../src/browser.ts";
import { Activity } from "./activity.ts";
import { button, byId, clipped, counted, element, number, size } from "./dom.ts";
import type { Row, Shown } from "./shown.ts";
import { Tally } from "./tally.ts";
import { describe } from "./tree.ts";

/** Measures a local tensor at once. For one that must be downloaded, it gives the cost and waits to be asked. */
export function showDetails(model: Shown, row: Row): void {
  const place = byId("values");
  const cost = row.byteLength === 0 ? undefined : model.costOf(row);
  const ask = button(cost === undefined ? "Measure" : "Download and measure", measure);
  function measure(): void {
    const activity = new Activity(place, "Measuring");
    const { signal } = activity;
    if (document.activeElement === ask) byId("details").focus();
    activity.run(async () => {
      const tally = new Tally();
      const onProgress = activity.showProgress.bind(activity);
      for await (const piece of readPieces(await model.holderOf(row, signal), row.name, { signal, onProgress })) {
        tally.add(piece);
      }
      return resultOf(tally);
    }, () => [ask]);
  }
  Activity.current?.stop();
  byId("chosen").replaceChildren(element("span", "", clipped(row.name, 2000)));
  byId("about").replaceChildren(element("span", "", describe(row)));
  byId("details").hidden = false;
  if (cost === undefined) return measure();
  const amount = cost === Infinity ? "up to the whole file" : size(cost);
  place.replaceChildren(element("p", "", `Measuring its values downloads ${amount}.`), ask);
  ask.focus({ preventScroll: true });
}

function resultOf(tally: Tally): Node[] {
  const { count, finite, first } = tally;
  if (count === 0) return [element("p", "", "It has no values.")];
  const facts = {
    ...finite > 0 && { Min: tally.min, Max: tally.max, Mean: tally.mean, Std: tally.std },
    NaN: tally.nans,
    Infinite: tally.infinities,
    Zero: tally.zeros,
  };
  const cells = Object.entries(facts).map(([label, value]) => {
    const isAlarming = /NaN|Infinite/.test(label) && value > 0;
    return element("div", isAlarming ? "failed" : "", element("dt", "", label), element("dd", "", number(value)));
  });
  return [
    element("p", "", `Measured ${count === 1 ? "its" : "all"} ${counted(count, "value")}.`),
    ...tally.bins.length > 1 ? histogramOf(tally) : [],
    element("dl", cells.some(({ textContent }) => textContent.length > 17) ? "facts wide" : "facts", ...cells),
    element("p", "faint", `Values: ${first.map(number).join("; ")}${count > first.length ? "; …" : ""}`),
  ];
}

function histogramOf({ bins, firstBin, width, min, max }: Tally): Node[] {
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
