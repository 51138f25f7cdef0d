// Each process reads only its share of a Llama-style model, for tensor parallelism.
//
//   torchrun --nproc-per-node 4 --no-python deno run -A examples/rank.ts MODEL
//   mpirun -n 4 bun examples/rank.ts MODEL
import process from "node:process";
import { open } from "../mod.ts";

// As torchrun, Open MPI and MPICH set them.
const { env } = process;
const rank = Number(env.RANK ?? env.OMPI_COMM_WORLD_RANK ?? env.PMI_RANK ?? 0);
const worldSize = Number(env.WORLD_SIZE ?? env.OMPI_COMM_WORLD_SIZE ?? env.PMI_SIZE ?? 1);

function axis(name: string): number | null {
  if (/(o_proj|down_proj)\.weight$/.test(name)) return 1;
  return /(q_proj|k_proj|v_proj|gate_proj|up_proj|embed_tokens|lm_head)\.(weight|bias)$/.test(name) ? 0 : null;
}

using model = open(process.argv[2]);
const share = await model.read({ split: { rank, worldSize, axis } });
const byteLength = share.values().reduce((sum, tensor) => sum + tensor.byteLength, 0);
console.log(`rank ${rank} of ${worldSize}: ${share.size} tensors, ${byteLength} bytes`);
