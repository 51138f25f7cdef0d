// The real model that the tests quantize, and the functions of real_model.py.
import { join } from "node:path";
import { ownersPython, realModel } from "../../tools/peers.ts";
import { ROOT, succeed } from "../support.ts";

export const TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"];

export const smol = () => realModel("HuggingFaceTB/SmolLM2-135M-Instruct", ...TOKENIZER_FILES);

export const python = (...args) =>
  JSON.parse(succeed([ownersPython(), join(ROOT, "tests/owners/real_model.py"), ...args]).trim().split("\n").at(-1));
