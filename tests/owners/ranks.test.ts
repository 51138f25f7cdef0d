// Checkpoints that PyTorch and DeepSpeed write with 1 to 4 ranks, against each tool's own consolidation.
import assert from "node:assert/strict";
import { cpSync, existsSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { open } from "../../mod.ts";
import { openModel } from "../../src/ops/mod.ts";
import { ownersPython } from "../../tools/peers.ts";
import { assertSameTensors, ROOT, succeed, workplace } from "../support.ts";

const ZERO = [1, 2, 3].flatMap((stage) => [`zero${stage}`, `zero${stage}-bf16`]);
const FORMS = ["dcp", "dcp-trainer", "dcp-safetensors", "dtensor", ...ZERO];

for (const ranks of [1, 2, 3, 4]) {
  test(`what ${ranks} ranks have saved equals its own consolidation`, async () => {
    using at = workplace();
    const python = ownersPython();
    const env = { ...process.env, PATH: `${join(python, "..")}:${process.env.PATH}` };
    const launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", `--nproc-per-node=${ranks}`];
    succeed([python, ...launch, join(ROOT, "tests/owners/save.py"), at()], { env });
    for (const form of FORMS) {
      // The safetensors form does not record how many ranks there were.
      const [options, flag] = form === "dcp-safetensors" ? [{ ranks }, ` --ranks ${ranks}`] : [{}, ""];
      using expected = open(at(`${form}.safetensors`));
      using model = await openModel(at(form), options);
      at.cli(`convert ${form} -o out.safetensors --force${flag}`);
      assertSameTensors(open(at("out.safetensors")), expected);
      const share = { split: { rank: 1, worldSize: 2, axis: -1 } };
      assertSameTensors(await model.read(share), await expected.read(share));

      const lost = ranks - 1;
      if (ranks === 1) continue;
      cpSync(at(form), at("partial"), { recursive: true });
      const pattern = new RegExp(`__${lost}_\\d|rank_${lost}(\\.pt|_mp)|shard-0000${lost + 1}`);
      for (const name of readdirSync(at("partial"), { recursive: true }).filter((name) => pattern.test(name))) {
        rmSync(at(`partial/${name}`));
      }
      const { code, message } = at.json("convert partial -o none.safetensors", 1).error;
      assert.equal(code, "missing-shard", form);
      assert.match(message, new RegExp(`__${lost}_|rank ${lost} |shard ${ranks} |--ranks`));
      assert(!existsSync(at("none.safetensors")));
      rmSync(at("partial"), { recursive: true });
    }
    assert.match(at.cli("inspect dcp-trainer"), /--select model\b/);
  });
}
