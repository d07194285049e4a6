// What the server sends (views/page_data.py), and what the page keeps. Undefined numbers are null.

type Maybe = number | null;
type Json = string | number | boolean | null | Json[] | { [name: string]: Json };

interface Tracked {
  id: Maybe; // null for a set of tokens
  name: string;
  firstOf: string | null;
  probs: Maybe[][] | null;
  ranks: Maybe[][];
}

/** One method's reading. Arrays are by layer, position and place among the top tokens. */
interface Grid {
  method: string;
  title: string;
  meaning: string;
  about: string;
  note: string;
  layers: number[];
  positions: number[];
  inputs: string[];
  names: Record<number, string>;
  ids: number[][][];
  probs: Maybe[][][] | null; // null where a method has ranks alone
  kl: Maybe[][] | null;
  output: { ids: number[][]; probs: number[][]; greedy: number[] };
  tracked: Tracked[];
  band: { title: string; words: [string, number][][] } | null;
}

type Tone = "top" | "followed" | "up" | "down";
type Measure = "probability" | "rank";

interface Cell {
  text: string;
  shade: number; // 0 to 1
  tone: Tone;
  value?: string;
  hint?: string;
  isAnswer?: boolean;
  isFaint?: boolean;
}

interface Column {
  head: string;
  under: string;
  output: Cell;
  cell: (row: number) => Cell;
}

interface Curve {
  name: string;
  values: Maybe[];
}

interface About {
  model: string;
  remote: boolean;
  depth: number;
  chat: boolean;
  methods: { name: string; title: string; meaning: string; fitted: string | null }[];
}

interface Tokens {
  text: string;
  ids: number[];
  shown: string[];
  ended: boolean;
}

interface Ledger {
  title: string;
  caption: string;
  layers: number[];
  sources: Maybe[][];
  unsplit: boolean[];
}

interface Attribution {
  title: string;
  caption: string;
  base: number;
  blocks: number[];
  parts: string[];
  effects: Maybe[][];
  head_effects: Maybe[][] | null;
  under: number;
  noiseNote: string;
}

/** The rows are those of the last queries, and each ends at its own position. */
interface Pattern {
  head: string;
  heads: number;
  weights: Maybe[][];
}

interface Steering {
  title: string;
  id: number;
  met: boolean;
  verdict: string;
  kl: Maybe;
}

interface Call {
  operation: string;
  arguments: Record<string, Json>;
  outlasts?: boolean; // only Stop cancels it
}

/** Empty while it is awaited. An error that `lasts` would come again. */
interface Answer<Value> {
  value?: Value;
  warnings?: string[];
  error?: string;
  lasts?: boolean;
}

type Change =
  | { kind: "Ablate"; layer: string }
  | { kind: "Mask"; layer: string; sources: number }
  | { kind: "Patch"; layer: number; source: string; source_position: number }
  | { kind: "Steer"; layer: number; toward: string };

/** With `isOnward` it also acts at every later position. */
interface Edit {
  change: Change;
  position: number;
  isOn: boolean;
  isOnward: boolean;
}

type Message = { role: string; content: string };

/** All of it is in the address. A position, layer or token of -1 is one that has not been chosen. */
interface State {
  prompt: string;
  isChat: boolean;
  turns: Message[];
  written: number[];
  writtenUnder: string;
  method: string;
  compares: boolean;
  compared: string[];
  followed: number;
  measure: string;
  layer: number;
  position: number;
  tab: string;
  effect: string;
  head: string;
  edits: Edit[];
  shows: string;
  hasSecond: boolean;
  second: string;
  secondPosition: number;
}

/** What every view is drawn from. `edits` are those in force, as the server takes them. */
interface Scene {
  about: About;
  prompt: Json;
  tokens: Tokens;
  layer: number;
  position: number;
  edits: Json[];
}
