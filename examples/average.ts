// Averages two checkpoints, in constant memory however large they are.
//
//   deno run -A examples/average.ts FIRST SECOND OUTPUT
import process from "node:process";
import { average, openModel, saveModel } from "../src/ops/mod.ts";

const [firstPath, secondPath, output] = process.argv.slice(2);
using first = await openModel(firstPath);
using second = await openModel(secondPath);
const mean = average([first, second]);
const { files } = await saveModel(output, mean, { metadata: { format: "pt" } });
console.log([...mean.notes, `Wrote ${files}`].join("\n"));
