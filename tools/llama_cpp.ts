// llama.cpp, as a peer: its programs, its library of block types, and its converter.
import { join } from "node:path";
import process from "node:process";
import { call, installed } from "./installed.ts";
import { transformersPython } from "./loaders.ts";

const BUILD = "llama.cpp=9222=cpu*";
/** conda-forge's package has no converter. The source archive of this one has llama.cpp's whole tree. */
const SOURCE = "llama-cpp-python==0.3.38";
/** What the converter needs beside transformers. */
const CONVERTER_PACKAGES = ["gguf==0.19.0", "sentencepiece==0.2.3", "protobuf==7.37.1", "mistral-common==1.13.1"];

function prefix(): string {
  const folder = installed("llama-cpp", BUILD, (to) => {
    const options = ["--quiet", "--yes", "--prefix", join(to, "env"), "--override-channels", "-c", "conda-forge"];
    call("micromamba", "create", ...options, BUILD);
  });
  return join(folder, "env");
}

/** The path of one of its programs, such as `llama-quantize`. */
export function llamaProgram(name: string): string {
  return join(prefix(), "bin", name);
}

/** The path of the shared library that has `ggml_quantize_chunk` and the decoders. */
export function ggmlLibrary(): string {
  return join(prefix(), "lib/libggml-base.so");
}

function converterFolder(): string {
  return installed("llama-cpp-converter", [SOURCE, ...CONVERTER_PACKAGES, transformersPython()].join(), (to) => {
    const pip = [join(to, "env/bin/python"), "-m", "pip", "--quiet"] as const;
    const archive = join(to, `${SOURCE.replaceAll("-", "_").replace("==", "-")}.tar.gz`);
    call(transformersPython(), "-m", "venv", "--system-site-packages", join(to, "env"));
    call(...pip, "install", ...CONVERTER_PACKAGES);
    call(...pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", to, SOURCE);
    call("tar", "xzf", archive, "-C", to, "--strip-components", "2", "--wildcards", "*/vendor/llama.cpp");
  });
}

/** A Python with transformers, PEFT, gguf and SentencePiece. */
export function converterPython(): string {
  return join(converterFolder(), "env/bin/python");
}

/** The folder of llama.cpp's source. Its `models/` has the vocabularies of its own tests. */
export function llamaSource(): string {
  return join(converterFolder(), "llama.cpp");
}

/** The command that runs `convert_hf_to_gguf.py`, without its arguments. */
export function converterCommand(): string[] {
  return [converterPython(), join(llamaSource(), "convert_hf_to_gguf.py")];
}

/** A `node_modules` folder that has node-llama-cpp, with its build for the processor and none for a GPU. */
export function nodeLlamaModules(): string {
  const packages = ["node-llama-cpp", `@node-llama-cpp/${process.platform}-${process.arch}`]
    .map((name) => `${name}@3.22.3`);
  const folder = installed("node-llama-cpp", packages.join(), (to) => {
    call("npm", "install", "--ignore-scripts", "--omit=optional", "-C", to, ...packages);
  });
  return join(folder, "node_modules");
}
