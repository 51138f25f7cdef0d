// Hands a table of embeddings to TensorFlow.js, and finds the rows that are nearest to one of them.
//
//   deno run -A examples/tensorflow.ts gpt2 wte.weight 3290
import process from "node:process";
import "@tensorflow/tfjs-backend-cpu";
import * as tf from "@tensorflow/tfjs-core";
import { open } from "../mod.ts";

const [path, name, index] = process.argv.slice(2);
using model = open(path);
const stored = model.get(name);

// The CPU backend keeps the array that it is given, so an aligned F32 tensor stays on the mapping.
const values = stored.dtype === "F32" ? stored.data : stored.to("F32").data;
const table = tf.tensor(values, [...stored.shape], "float32");
const query = tf.gather(table, [Number(index)]);
const similarities = tf.div(tf.reshape(tf.matMul(table, query, false, true), [-1]), tf.norm(table, 2, 1));
const { indices } = tf.topk(similarities, Math.min(3, stored.shape[0]));
console.log(`Nearest rows: ${(await indices.data()).join(", ")}`);
console.log(`Copied: ${table.dataSync() !== values}`);
