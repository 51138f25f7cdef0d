// Where we follow huggingface_hub: its listing, its variables and its tokens.
import assert from "node:assert/strict";
import { existsSync, lstatSync, readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { open, serialize } from "../../mod.ts";
import { hubCacheFolder, hubToken } from "../../src/io/hub/settings.ts";
import { download } from "../../src/ops/mod.ts";
import { COMMIT, serveHub } from "../hub.ts";
import { serve } from "../server.ts";
import { assertSameTensors, filled, IS_WINDOWS, workplace } from "../support.ts";
import { withVariables } from "./variables.ts";

const encode = (value) => new TextEncoder().encode(JSON.stringify(value));
const FILES = {
  "config.json": encode({}),
  "a/one.txt": encode(1),
  "a/same.txt": encode(1),
  "model.safetensors": serialize(filled(1, 40)),
};
const UNSET = Object.fromEntries(
  "HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN_PATH HF_PROFILE HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_HUB_OFFLINE".split(
    " ",
  )
    .map((name) => [name, undefined]),
);

/** A Hub whose `siblings` are cut short, and whose tree has one entry a page. `linkOf(url, page)` leads to the next. */
async function pagedHub(linkOf) {
  const stack = await serveHub("o/r", FILES);
  const at = stack.use(workplace());
  const { hub } = stack;
  const answerFile = hub.fault;
  const entries = [{ type: "directory", path: "a" }, ...Object.keys(FILES).map((path) => ({ type: "file", path }))];
  hub.fault = (exchange) => {
    const page = Number(exchange.url.searchParams.get("cursor"));
    if (exchange.path === `api/models/o/r/tree/${COMMIT}` && exchange.url.searchParams.get("recursive") === "true") {
      const link = page + 1 < entries.length ? `<${linkOf(hub.url(exchange.path), page + 1)}>; rel="next"` : undefined;
      Object.assign(exchange, { status: 200, headers: { link }, body: encode([entries[page]]) });
    } else if (exchange.path.startsWith("api/models/o/r/revision/")) {
      Object.assign(exchange, { status: 200, body: encode({ sha: COMMIT, siblings: [{ rfilename: "config.json" }] }) });
    } else answerFile(exchange);
  };
  stack.use(withVariables({ ...UNSET, HF_ENDPOINT: hub.origin, HF_HOME: at("home"), HF_TOKEN: "hf_SECRET" }));
  return Object.assign(stack, { at });
}

const nextPage = (url, page) => `${url}?recursive=true&cursor=${page}`;

test("a repository is listed by all pages of its tree, at one commit", async () => {
  await using world = await pagedHub(nextPage);
  assert.deepEqual((await download("hf://o/r")).files.toSorted(), Object.keys(FILES).sort());
  const pages = world.hub.log.filter(({ path }) => path.includes("/tree/"));
  assert.deepEqual(pages.map(({ request }) => request.authorization), Array(5).fill("Bearer hf_SECRET"));
});

test("a link to a page on another host is asked of the endpoint, and that host hears nothing", async () => {
  await using other = await serve();
  await using _ = await pagedHub((_, page) => nextPage(other.url("api/tree"), page));
  assert.equal((await download("hf://o/r")).files.length, 4);
  assert.deepEqual(other.log, []);
});

test("a listing that goes in a circle, or loses a page, is an error and not a shorter model", async () => {
  for (const linkOf of [(url) => nextPage(url, 1), (url, page) => nextPage(`${url}/absent`, page), () => "http://["]) {
    await using world = await pagedHub(linkOf);
    await assert.rejects(download("hf://o/r"), { code: /network-error|file-not-found/ });
    assert(!existsSync(world.at("home")));
  }
});

test("a mirror that has no tree is listed by its siblings", async () => {
  await using world = await serveHub("o/r", FILES);
  using at = workplace();
  using _ = withVariables({ ...UNSET, HF_ENDPOINT: world.hub.origin, HF_HOME: at("home") });
  const answer = world.hub.fault;
  world.hub.fault = (exchange) => exchange.path.includes("/tree/") || answer(exchange);
  assert.equal((await download(`hf://o/r@${COMMIT}`)).files.length, 4);
});

test("variables in the Hub's paths are expanded as Python expands them", () => {
  using at = workplace();
  at.put({ "x/token": "hf_home\n", "x/other": "hf_other" });
  using _ = withVariables({ ...UNSET, HF_HOME: "$HF_TEST_ROOT/x", HF_TEST_ROOT: at(), HF_TEST_UNSET: undefined });
  assert.deepEqual([hubCacheFolder(), hubToken()], [`${at()}/x/hub`, "hf_home"]);
  using __ = withVariables({
    HF_HUB_CACHE: "${HF_TEST_ROOT}y/$HF_TEST_UNSET/${",
    HF_TOKEN_PATH: "${HF_TEST_ROOT}/x/other",
  });
  assert.deepEqual([hubCacheFolder(), hubToken()], [`${at()}y/$HF_TEST_UNSET/\${`, "hf_other"]);
  using ___ = withVariables({ HF_HUB_CACHE: "%HF_TEST_ROOT%/100%%" });
  assert.equal(hubCacheFolder(), IS_WINDOWS ? `${at()}/100%` : "%HF_TEST_ROOT%/100%%");
});

test("HF_PROFILE takes its own stored token, and no other even if it has none", () => {
  using at = workplace();
  at.put({
    token: "hf_file",
    stored_tokens: "[work]\nhf_token = hf_plain\n\n[oauth-work]\r\nrefresh_token = r\r\nhf_token = hf_50%\r\n" +
      "[oauth-empty]\n# hf_token = hf_comment\n[oauth-last]\nhf_token = hf_last\n",
  });
  const tokenOf = (HF_PROFILE, more) => {
    using _ = withVariables({ ...UNSET, HF_HOME: at(), HF_TOKEN: "hf_variable", HF_PROFILE, ...more });
    return hubToken();
  };
  assert.deepEqual(
    [undefined, "work", "last", "empty", "absent"].map((profile) => tokenOf(profile)),
    ["hf_variable", "hf_50%", "hf_last", undefined, undefined],
  );
  assert.equal(tokenOf("work", { HF_HUB_DISABLE_IMPLICIT_TOKEN: "1" }), undefined);
});

test("with HF_HUB_DISABLE_SYMLINKS, a snapshot has plain files, and no blob holds a second copy", async () => {
  await using world = await pagedHub(nextPage);
  using _ = withVariables({ HF_HUB_DISABLE_SYMLINKS: "1" });
  const { path } = await download("hf://o/r");
  for (const [name, bytes] of Object.entries(FILES)) {
    assert(lstatSync(`${path}/${name}`).isFile(), name);
    assert.deepEqual(new Uint8Array(readFileSync(`${path}/${name}`)), bytes);
  }
  assert.deepEqual(readdirSync(world.at("home/hub/models--o--r/blobs")), []);
  assert.equal((await download("hf://o/r")).fetchedBytes, 0);
  using model = open("hf://o/r");
  assertSameTensors(model, filled(1, 40));
});
