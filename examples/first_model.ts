// Writes a small model, maps it, and prints it.
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { open, save, Tensor } from "../mod.ts";

const folder = mkdtempSync(join(tmpdir(), "tensorfile-"));
const path = join(folder, "model.safetensors");

await save(path, {
  "linear.weight": new Tensor("F32", [2, 3], new Float32Array([1, 2, 3, 4, 5, 6])).to("BF16"),
  "linear.bias": new Tensor("F32", [2], new Float32Array([0.5, -0.5])),
}, { metadata: { format: "pt" } });

{
  using model = open(path);
  console.log(`format: ${model.metadata.format}`);
  for (const [name, tensor] of model) {
    console.log(`${name}  ${tensor.dtype} [${tensor.shape.join(", ")}]  ${tensor.to("F32").data.join(" ")}`);
  }
}

rmSync(folder, { recursive: true });
