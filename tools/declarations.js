// Makes the built declarations compile in any project, whatever its `lib` and `types`. JSR forbids such directives in the
// source. This is JavaScript because it runs while the package is installed from git, on whichever runtime does that.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

const FOLDER = "dist/js";
/** The newer parts of the language that the declarations name. */
const LIBS = { "esnext.disposable": /Disposable\b|Symbol\.(dispose|asyncDispose)/, "esnext.float16": /Float16Array/ };
/** The types of Node's that a caller meets. The others are named only by internal declarations. */
const STAND_INS = { KeyObject: '{ readonly type: "secret" | "public" | "private" }' };

function standInsFor(imported) {
  const names = imported.replace(/\btype\b|\w+ as\b/g, "").match(/\w+/g);
  return names.map((name) => `type ${name} = ${STAND_INS[name] ?? "never"}; declare const ${name}: never;`).join(" ");
}

for (const name of readdirSync(FOLDER, { recursive: true }).filter((name) => name.endsWith(".d.ts"))) {
  const path = join(FOLDER, name);
  const text = readFileSync(path, "utf8");
  if (text.startsWith("#!")) continue;
  const libs = Object.keys(LIBS).filter((lib) => LIBS[lib].test(text)).map((lib) => `/// <reference lib="${lib}" />\n`);
  writeFileSync(
    path,
    libs.join("") + text.replace(/^import (.*) from "node:.*";$/gm, (_, names) => standInsFor(names)),
  );
}
