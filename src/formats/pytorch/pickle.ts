// Pickle protocols 0 to 5, read as data. Nothing is imported, called or evaluated.
import { collectAfter } from "../../../ffi/garbage.ts";
import { Fault } from "../../format/errors.ts";
import { latin1BytesOf, latin1TextOf } from "../../format/latin1.ts";
import { type Cursor, extentOf } from "../extent.ts";
import { corrupt, LIMITS, overLimit } from "../faults.ts";
import { hasMoreOpcodes, STOP } from "./opcode_count.ts";
import { Dict, Global, PersistentId, PickleCall, PickledBytes, type PickleValue, textOf } from "./values.ts";

/**
 * The globals and opcodes that the pickles of one file use. It is filled during reading, so it is also valid after a
 * failure.
 */
export class PickleUsage {
  readonly globals: Set<string> = new Set();
  /** 1 at the byte value of each opcode that was used. */
  readonly opcodes: Uint8Array = new Uint8Array(256);
  count = 0;
}

/** The value that a pickle holds, and its persistent IDs, which refer to data outside it. */
export interface Pickle {
  readonly root: PickleValue;
  readonly references: readonly PersistentId[];
}

/** A longer string is left in the file: it is probably the data of an array, which protocol 2 stores as text. */
const MAX_EAGER_BYTES = 2 ** 12;
const MAX_INTEGER_BYTES = 2 ** 10;
const SHARED_TUPLES = 8;
/**
 * After this many opcodes, the remaining ones are counted, to refuse a pickle over the limit before it fills memory.
 */
const UNCOUNTED_OPCODES = 100_000;
/** Python 2's names for modules, which protocols 0 to 2 still write. */
const MODULES: ReadonlyMap<string, string> = new Map([["__builtin__", "builtins"], ["copy_reg", "copyreg"]]);
const ESCAPES: Readonly<Record<string, string | undefined>> = { n: "\n", r: "\r", t: "\t" };
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** The stack and the memo of Python's unpickler. Its methods throw a `Fault`. */
class PickleMachine {
  readonly input: Cursor;
  readonly usage: PickleUsage;
  readonly stack: PickleValue[] = [];
  readonly marks: number[] = [];
  /** Python assigns memo keys in order, and an array is far smaller than a map. Other keys go in `sparseMemo`. */
  readonly memo: PickleValue[] = [];
  readonly sparseMemo = new Map<number, PickleValue>();
  /** The most recent tuples of integers. Equal ones are shared, since most tensors repeat a shape and its strides. */
  readonly tuples: PickleValue[][] = [];
  readonly references: PersistentId[] = [];

  constructor(input: Cursor, usage: PickleUsage) {
    this.input = input;
    this.usage = usage;
  }

  malformed(detail: string): Fault {
    return corrupt(`its pickle is malformed before byte ${this.input.position}: ${detail}`);
  }

  top(): PickleValue {
    if (this.stack.length <= (this.marks.at(-1) ?? 0)) throw this.malformed("the stack is empty");
    return this.stack[this.stack.length - 1];
  }

  pop(): PickleValue {
    this.top();
    return this.stack.pop()!;
  }

  popSome(count: number): PickleValue[] {
    if (this.stack.length - count < (this.marks.at(-1) ?? 0)) throw this.malformed("the stack is empty");
    return this.stack.splice(-count);
  }

  popToMark(): PickleValue[] {
    if (this.marks.length === 0) throw this.malformed("a mark is missing");
    return this.stack.splice(this.marks.pop()!);
  }

  line(): string {
    return latin1TextOf(this.input.line());
  }

  /** A whole number in decimal. */
  decimal(): number | bigint | boolean {
    const text = this.line().replace(/L?\r?$/, "");
    if (text === "00" || text === "01") return text === "01";
    if (text.length > MAX_INTEGER_BYTES || !/^-?\d+$/.test(text)) throw this.malformed("a number is not one");
    return Number.isSafeInteger(Number(text)) ? Number(text) : BigInt(text);
  }

  /** A whole number in two's complement. One too long to be a size or a key is kept as its bytes. */
  long(length: number): PickleValue {
    if (length > MAX_INTEGER_BYTES) return this.bytes(length);
    const unsigned = this.input.bytes(length).reduceRight((value, byte) => value << 8n | BigInt(byte), 0n);
    const value = BigInt.asIntN(8 * length, unsigned);
    return Number.isSafeInteger(Number(value)) ? Number(value) : value;
  }

  bytes(length: number): PickledBytes {
    return new PickledBytes(this.input.skip(length));
  }

  text(length: number): PickleValue {
    return length > MAX_EAGER_BYTES ? this.bytes(length) : decoder.decode(this.input.bytes(length));
  }

  global(module: string | undefined, name: string | undefined): Global {
    if (module === undefined || name === undefined || module.length + name.length > MAX_EAGER_BYTES) {
      throw this.malformed("a global's name is not a short text");
    }
    const global = new Global(`${MODULES.get(module) ?? module}.${name}`);
    this.usage.globals.add(global.name);
    return global;
  }

  namedGlobal(): Global {
    return this.global(decoder.decode(this.input.line()), decoder.decode(this.input.line()));
  }

  call([callee, args]: PickleValue[], isNew: boolean): PickleCall {
    if (callee === undefined || !Array.isArray(args)) throw this.malformed("a call has no arguments");
    return new PickleCall(callee, args, isNew);
  }

  reference(id: PickleValue): PersistentId {
    const reference = new PersistentId(id);
    this.references.push(reference);
    return reference;
  }

  recall(key: number): PickleValue {
    const value = this.sparseMemo.has(key) ? this.sparseMemo.get(key) : this.memo[key];
    if (value === undefined) throw this.malformed(`the memo has no entry ${key}`);
    return value;
  }

  remember(key: number): undefined {
    if (Number.isInteger(key) && key >= 0 && key <= this.memo.length && !this.sparseMemo.has(key)) {
      this.memo[key] = this.top();
    } else this.sparseMemo.set(key, this.top());
  }

  tuple(items: PickleValue[]): PickleValue[] {
    if (items.length > LIMITS.axes || !items.every(Number.isSafeInteger)) return items;
    const known = this.tuples.find((tuple) =>
      tuple.length === items.length && tuple.every((item, i) => Object.is(item, items[i]))
    );
    if (known) return known;
    if (this.tuples.unshift(Object.freeze(items) as PickleValue[]) > SHARED_TUPLES) this.tuples.pop();
    return items;
  }

  append(items: PickleValue[]): undefined {
    const top = this.top();
    if (top instanceof PickleCall) top.items ??= [];
    const list = top instanceof PickleCall ? top.items : top;
    if (!Array.isArray(list) || Object.isFrozen(list)) {
      throw this.malformed("items are added to something that is not a list");
    }
    for (const item of items) list.push(item);
  }

  assign(pairs: PickleValue[]): undefined {
    const top = this.top();
    if (top instanceof PickleCall) top.entries ??= [];
    const entries = top instanceof PickleCall || top instanceof Dict ? top.entries : undefined;
    if (!entries || pairs.length % 2 === 1) throw this.malformed("keys are set on something that is not a dict");
    for (const item of pairs) entries.push(item);
  }

  build(state: PickleValue): undefined {
    const top = this.top();
    if (!(top instanceof PickleCall)) throw this.malformed("a state is given to something that is not an object");
    top.state = top.state === undefined || top.state === null ? state : [top.state, state];
  }
}

/** The handler of each opcode, by its byte. A result other than `undefined` is pushed on the stack. */
const OPCODES: Readonly<Record<string, (m: PickleMachine) => PickleValue | undefined>> = {
  "\x80": (m) => { // PROTO
    const protocol = m.input.u8();
    if (protocol > 5) {
      throw new Fault("unsupported-checkpoint", `it uses pickle protocol ${protocol}, and we read 0 to 5.`);
    }
  },
  "\x95": (m) => void m.input.u64(), // FRAME
  "(": (m) => void m.marks.push(m.stack.length), // MARK
  "0": (m) => void (m.marks.at(-1) === m.stack.length ? m.popToMark() : m.pop()), // POP
  "1": (m) => void m.popToMark(), // POP_MARK
  "2": (m) => m.top(), // DUP

  "N": () => null,
  "\x88": () => true,
  "\x89": () => false,
  "I": (m) => m.decimal(),
  "L": (m) => m.decimal(),
  "K": (m) => m.input.u8(),
  "M": (m) => m.input.u16(),
  "J": (m) => m.input.u32() | 0,
  "\x8a": (m) => m.long(m.input.u8()),
  "\x8b": (m) => m.long(m.input.u32()),
  "F": (m) => Number(m.line().replace("inf", "Infinity")),
  "G": (m) => m.input.bigEndianF64(),

  "S": (m) => { // STRING: a Python 2 literal
    const text = m.line().trimEnd().slice(1, -1)
      .replace(
        /\\(x[\da-f]{2}|.)/gi,
        (_, code) => code.length > 1 ? String.fromCharCode(parseInt(code.slice(1), 16)) : ESCAPES[code] ?? code,
      );
    return new PickledBytes(extentOf(latin1BytesOf(text)));
  },
  "V": (m) =>
    // UNICODE
    m.line().replace(/\\(?:u[\da-fA-F]{4}|U00(?:0[\da-fA-F]|10)[\da-fA-F]{4})/g, (code) =>
      String.fromCodePoint(parseInt(code.slice(2), 16))),
  "\x8c": (m) => m.text(m.input.u8()),
  "X": (m) => m.text(m.input.u32()),
  "\x8d": (m) => m.text(m.input.u64()),
  "U": (m) => m.bytes(m.input.u8()), // SHORT_BINSTRING
  "T": (m) => m.bytes(m.input.u32()), // BINSTRING
  "C": (m) => m.bytes(m.input.u8()),
  "B": (m) => m.bytes(m.input.u32()),
  "\x8e": (m) => m.bytes(m.input.u64()),
  "\x96": (m) => m.bytes(m.input.u64()), // BYTEARRAY8
  "\x97": () => { // NEXT_BUFFER
    throw new Fault("unsupported-checkpoint", "its pickle keeps its buffers outside the file.");
  },
  "\x98": (m) => void m.top(), // READONLY_BUFFER

  ")": (m) => m.tuple([]),
  "]": () => [],
  "\x8f": () => [], // EMPTY_SET
  "t": (m) => m.tuple(m.popToMark()),
  "l": (m) => m.popToMark(),
  "\x91": (m) => m.popToMark(), // FROZENSET
  "\x85": (m) => m.tuple(m.popSome(1)),
  "\x86": (m) => m.tuple(m.popSome(2)),
  "\x87": (m) => m.tuple(m.popSome(3)),
  "a": (m) => m.append(m.popSome(1)),
  "e": (m) => m.append(m.popToMark()),
  "\x90": (m) => m.append(m.popToMark()), // ADDITEMS
  "}": () => new Dict([]),
  "d": (m) => {
    const pairs = m.popToMark();
    m.stack.push(new Dict([]));
    return m.assign(pairs);
  },
  "s": (m) => m.assign(m.popSome(2)),
  "u": (m) => m.assign(m.popToMark()),

  "p": (m) => m.remember(Number(m.decimal())),
  "q": (m) => m.remember(m.input.u8()),
  "r": (m) => m.remember(m.input.u32()),
  "\x94": (m) => m.remember(m.memo.length + m.sparseMemo.size), // MEMOIZE
  "g": (m) => m.recall(Number(m.decimal())),
  "h": (m) => m.recall(m.input.u8()),
  "j": (m) => m.recall(m.input.u32()),

  "c": (m) => m.namedGlobal(),
  "\x93": (m) => m.global(...m.popSome(2).map(textOf) as [string, string]), // STACK_GLOBAL
  "\x82": (m) => m.global("copyreg extension", String(m.input.u8())),
  "\x83": (m) => m.global("copyreg extension", String(m.input.u16())),
  "\x84": (m) => m.global("copyreg extension", String(m.input.u32())),
  "R": (m) => m.call(m.popSome(2), false), // REDUCE
  "\x81": (m) => m.call(m.popSome(2), true), // NEWOBJ
  "\x92": (m) => { // NEWOBJ_EX
    const parts = m.popSome(3);
    return Object.assign(m.call(parts, true), { entries: parts[2] instanceof Dict ? parts[2].entries : undefined });
  },
  "i": (m) => m.call([m.namedGlobal(), m.popToMark()], true), // INST
  "o": (m) => { // OBJ
    const [callee, ...args] = m.popToMark();
    return m.call([callee, args], true);
  },
  "b": (m) => m.build(m.pop()),
  "P": (m) => m.reference(m.line()),
  "Q": (m) => m.reference(m.pop()),
};

const BY_BYTE = Array.from({ length: 256 }, (_, byte) => OPCODES[String.fromCharCode(byte)]);

/** Reads one pickle, and leaves `input` after it. Throws a `Fault`. */
export function readPickle(input: Cursor, usage: PickleUsage): Pickle {
  const machine = new PickleMachine(input, usage);
  for (let count = 1;; count++) {
    const opcode = input.u8();
    if (opcode === STOP) break;
    if (++usage.count > LIMITS.opcodes) throw overLimit("pickle opcodes", LIMITS.opcodes);
    if (!BY_BYTE[opcode]) throw machine.malformed(`${opcode} is not an opcode`);
    const value = BY_BYTE[opcode](machine);
    usage.opcodes[opcode] = 1;
    if (value !== undefined) machine.stack.push(value);
    if (count === UNCOUNTED_OPCODES && hasMoreOpcodes(input, LIMITS.opcodes - usage.count)) {
      usage.count = Infinity;
      throw overLimit("pickle opcodes", LIMITS.opcodes);
    }
  }
  machine.memo.length = 0;
  collectAfter(machine.references.length);
  return { root: machine.pop(), references: machine.references };
}
