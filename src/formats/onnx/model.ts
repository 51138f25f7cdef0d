// A `ModelProto`: the initializers of its graphs, and what its operators ask of a runtime.
import { Fault } from "../../format/errors.ts";
import { counted, quote, quoteSome } from "../../format/text.ts";
import type { Range } from "../../tensor/expression.ts";
import type { CheckpointTensor } from "../array.ts";
import { type Container, emptyContainer } from "../container.ts";
import { Cursor, type Extent } from "../extent.ts";
import { corrupt, overLimit } from "../faults.ts";
import { Unpacker } from "../zip/unpacker.ts";
import { delimited, entryOf, type Field, fieldsOf, stringOf } from "./protobuf.ts";
import { type OnnxReading, readTensor } from "./tensor.ts";

const MODEL = { graph: 7, metadata: 14, trainingInfo: 20, function: 25 } as const;
const GRAPH = { node: 1, initializer: 5, sparseInitializer: 15 } as const;
const NODE = { output: 2, operator: 4, attribute: 5, domain: 7 } as const;
const ATTRIBUTE = { tensor: 5, graph: 6, tensors: 10, graphs: 11 } as const;
const FUNCTION = { name: 1, node: 7, domain: 10 } as const;
const SPARSE_VALUES = 1;

/** For initializers, graphs, functions, operators and entries of metadata, each. */
const MAX_COUNT = 1_000_000;
/** A smaller constant is a shape or a setting, and not worth a mention. */
const LEAST_WEIGHT_ELEMENTS = 256;
/** A shorter tensor has room neither for so many elements nor for the name of a file. Most constants are such. */
const LEAST_WEIGHT_BYTES = 17;
/** The domains whose operators ONNX Runtime has built in. */
const BUILT_IN_DOMAIN =
  /^(?:|ai\.onnx(?:\.ml|\.training|\.preview(?:\.training)?)?|com\.microsoft(?:\.nchwc)?|com\.ms\.internal\.nhwc)$/;
/** Built-in operators that call Python, or load a compiled program from the model. */
const RUNS_CODE = ["PythonOp", "PythonOpGrad", "EPContext", "Snpe"];
/** Operators that take integer codes, whose scales and zero points are further inputs. */
const TAKES_CODES =
  /^(?:DequantizeLinear|QLinear.+|(?:MatMul|Conv)Integer.*|DynamicQuantize(?:MatMul|LSTM)|QAttention|QGemm|QMoE|QEmbedLayerNormalization|MatMul(?:NBits|Bnb4|FpQ4)|GatherBlockQuantized)$/;

/** Lists a model. Throws a `Fault`. */
export function listOnnx(file: Extent): Container {
  return new ModelReader(file).read();
}

class ModelReader {
  readonly #reading: OnnxReading;
  readonly #cursor: Cursor;
  readonly #container: Container;
  /** The branches and bodies of operators such as `If` and `Loop`. */
  readonly #subgraphs: Range[] = [];
  /** How many initializers have each name. */
  readonly #names = new Map<string, number>();
  /** Operators from other domains that are called, and those that the model defines itself. */
  readonly #called = new Set<string>();
  readonly #defined = new Set<string>();
  #nodes = 0;

  constructor(file: Extent) {
    this.#cursor = new Cursor(file);
    this.#container = emptyContainer("onnx");
    this.#reading = { cursor: this.#cursor, container: this.#container, unpacker: new Unpacker(file.source) };
  }

  read(): Container {
    const container = this.#container;
    const graphs: Range[] = [];
    for (const field of fieldsOf(this.#cursor, { start: 0, end: this.#cursor.extent.byteLength })) {
      if (field.number === MODEL.graph) graphs.push(delimited(field));
      else if (field.number === MODEL.metadata) container.metadata.set(...entryOf(this.#cursor, field));
      else if (field.number === MODEL.function) this.#readFunction(field);
      else if (field.number === MODEL.trainingInfo && container.others.length === 0) {
        container.others.push({ path: "training_info", what: "graphs for training" });
      }
      checkCount(Math.max(graphs.length, container.metadata.size, this.#defined.size));
    }
    if (graphs.length === 0) throw corrupt("it has no graph");
    // On the web, each initializer that is not at hand starts the reader again, so the nodes are left until last.
    for (const graph of graphs) this.#readInitializers(graph, { isTop: true });
    for (const graph of graphs) this.#readNodes(graph, GRAPH.node);
    for (const graph of this.#subgraphs) {
      this.#readInitializers(graph, { isTop: false });
      this.#readNodes(graph, GRAPH.node);
    }
    this.#summarize();
    return container;
  }

  #summarize(): void {
    const container = this.#container;
    const foreign = [...this.#called.difference(this.#defined)];
    if (foreign.length > 0) container.needsCode = `ONNX with operators that run other code: ${quoteSome(foreign, 3)}`;
    container.others.push({ path: "graph", what: `the computation, in ${counted(this.#nodes, "node")}` });
    container.notes.push("The names and layouts are those of the ONNX graph. Other loaders expect others.");
    const repeated = this.#names.keys().filter((name) => this.#names.get(name)! > 1).toArray();
    if (repeated.length > 0) {
      container.notes.push(`Several graphs have ${quoteSome(repeated, 3)}, so the later ones end in #2 and so on.`);
    }
  }

  #readInitializers(graph: Range, { isTop }: { isTop: boolean }): void {
    for (const field of fieldsOf(this.#cursor, graph)) {
      if (field.number === GRAPH.initializer) this.#add(readTensor(this.#reading, field), isTop);
      if (field.number !== GRAPH.sparseInitializer) continue;
      for (const inner of fieldsOf(this.#cursor, delimited(field))) {
        if (inner.number !== SPARSE_VALUES) continue;
        const { name } = readTensor(this.#reading, inner);
        this.#add({ name, found: { code: "unsupported-checkpoint", reason: "sparse" } }, isTop);
      }
    }
  }

  /** Each subgraph has names of its own, so two of them may use the same one. */
  #add({ name, found }: { name: string; found: CheckpointTensor }, isTop: boolean): void {
    const count = (this.#names.get(name) ?? 0) + 1;
    if (name === "") throw corrupt("one of its initializers has no name");
    if (count > 1 && isTop) {
      throw new Fault("duplicate-name", `its graph has two initializers named ${quote(name)}.`, name);
    }
    this.#names.set(name, count);
    this.#container.tensors.push({ path: count > 1 ? `${name}#${count}` : name, group: undefined, found });
    checkCount(this.#container.tensors.length);
  }

  #readFunction(message: Field): void {
    let name = "";
    let domain = "";
    for (const field of fieldsOf(this.#cursor, delimited(message))) {
      if (field.number === FUNCTION.name) name = stringOf(this.#cursor, field);
      if (field.number === FUNCTION.domain) domain = stringOf(this.#cursor, field);
    }
    if (!BUILT_IN_DOMAIN.test(domain)) this.#defined.add(`${domain}:${name}`);
    this.#readNodes(message, FUNCTION.node);
  }

  #readNodes(message: Range, fieldNumber: number): void {
    for (const field of fieldsOf(this.#cursor, message)) if (field.number === fieldNumber) this.#readNode(field);
  }

  #readNode(node: Field): void {
    const cursor = this.#cursor;
    let output: Field | undefined;
    let operator = "";
    let domain = "";
    for (const field of fieldsOf(cursor, delimited(node))) {
      if (field.number === NODE.output) output = field;
      else if (field.number === NODE.operator) operator = stringOf(cursor, field);
      else if (field.number === NODE.domain) domain = stringOf(cursor, field);
      else if (field.number === NODE.attribute) this.#readAttribute(field, output);
    }
    if (!BUILT_IN_DOMAIN.test(domain) || RUNS_CODE.includes(operator)) this.#called.add(`${domain}:${operator}`);
    if (TAKES_CODES.test(operator)) {
      this.#container.hiddenQuantization ??= `its graph has the operator ${quote(operator)}`;
    }
    this.#nodes++;
    checkCount(this.#called.size);
  }

  #readAttribute(attribute: Field, output: Field | undefined): void {
    const { nonStateTensors, dataFiles } = this.#container;
    for (const field of fieldsOf(this.#cursor, delimited(attribute))) {
      if (field.number === ATTRIBUTE.graph || field.number === ATTRIBUTE.graphs) this.#subgraphs.push(delimited(field));
      const isTensor = field.number === ATTRIBUTE.tensor || field.number === ATTRIBUTE.tensors;
      if (
        isTensor && field.end - field.start >= LEAST_WEIGHT_BYTES &&
        readTensor(this.#reading, field).elements >= LEAST_WEIGHT_ELEMENTS
      ) {
        nonStateTensors.push({
          path: output ? stringOf(this.#cursor, output) : "",
          what: "a constant of a node, and no initializer",
        });
      }
      checkCount(Math.max(this.#subgraphs.length, nonStateTensors.length, dataFiles.size));
    }
  }
}

function checkCount(count: number): void {
  if (count > MAX_COUNT) throw overLimit("the parts of an ONNX model", MAX_COUNT);
}
