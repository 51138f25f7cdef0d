/**
 * All that a web page can use. It imports nothing of Node's, so it needs no polyfill.
 *
 * @module
 */
export * from "./core.ts";
export * from "./remote.ts";
