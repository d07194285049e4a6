// What the server sends (views/page_data.py), and how it is drawn. Undefined numbers are null.

type Maybe = number | null;
type Json = string | number | boolean | null | Json[] | { [name: string]: Json };
type Point = [x: number, y: number];

interface Tracked {
  id: number; // below -1 for a set of tokens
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
  runsLayers: boolean;
  wordsOnly: boolean;
  layers: number[];
  positions: number[];
  inputs: string[];
  names: Record<number, string>;
  ids: number[][][];
  probs: Maybe[][][] | null; // null where a method has ranks alone
  kl: Maybe[][] | null;
  entropy: Maybe[][] | null;
  output: { ids: number[][]; probs: number[][]; greedy: number[] };
  tracked: Tracked[];
  band: { title: string; words: [string, number][][] } | null;
}

/** With `before`, the unedited reading, their difference is drawn. */
interface Shown {
  grid: Grid;
  before?: Grid;
}

/** How a reading is drawn. If `mapped` is among the `followed` ids, its numbers fill the grid. */
interface Look {
  followed: number[];
  mapped: number;
  measure: string;
  colour: string;
}

type Tone = "top" | "nats" | "changed" | "absent" | "up" | "down" | `followed${number}`;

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
  output?: Cell;
  cell: (row: number) => Cell;
}

interface Curve {
  name: string;
  style: string;
  values: Maybe[];
}

interface Ledger {
  title: string;
  caption: string;
  layers: number[];
  sources: Maybe[][];
  unsplit: boolean[];
}

/** Effects smaller than `under` may be rounding. */
interface Effects {
  title: string;
  caption: string;
  base: number;
  under: number;
  noiseNote: string;
}

interface Attribution extends Effects {
  blocks: number[];
  parts: string[];
  effects: Maybe[][];
  head_effects: Maybe[][] | null;
}

/** Arrays are by layer, position and head. */
interface PatchingMap extends Effects {
  part: string;
  sourceText: string;
  source: number;
  layers: number[];
  positions: number[];
  inputs: string[];
  sourcePositions: Maybe[];
  sourceInputs: (string | null)[];
  effects: Maybe[][];
  kl: Maybe[][];
  headEffects: Maybe[][][] | null;
}

/** `weightsOf` reads the weights, which are of the queries from the first on. */
interface Patterns {
  blocks: number[];
  heads: number;
  tokens: string[];
  firstQuery: number;
  shown: string[];
  full: number;
  weights: string;
}

interface CircuitNode {
  name: string;
  token: string;
  centre: Point;
  size: Point;
}

interface CircuitEdge {
  name: string;
  sender: string;
  node: string;
  input: string;
  score: number;
  curve: Point[];
  tip: Point;
}

/** Of so many `top` edges, less the dead ends. */
interface CircuitPicture {
  top: number;
  size: Point;
  nodes: CircuitNode[];
  edges: CircuitEdge[];
}

interface Circuit {
  caption: string;
  metric: string;
  base: number;
  source: number;
  edges: number;
  first: [name: string, score: number][];
  pictures: CircuitPicture[];
  lack: string; // why there are no pictures
}

interface Sweep {
  title: string;
  base: number;
  values: number[];
  probability: number[];
}

interface Reply {
  text: string;
  ids: number[];
  shown: string[];
}

/** To a phrase. `places` says which of its tokens have a move. */
interface Steering {
  phrase: string;
  ids: number[];
  shown: string[];
  places: number[];
  written: { ids: number[]; shown: string[] };
  flipped: boolean;
  kl: Maybe;
}
