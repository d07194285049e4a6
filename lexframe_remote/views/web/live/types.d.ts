// What the live page asks, what it keeps, and what it derives from that.

interface About {
  model: string;
  identity: string;
  remote: boolean;
  depth: number;
  chat: boolean;
  methods: { name: string; title: string; meaning: string; fitted: string | null }[];
}

/** The first `typed` tokens are the prompt's. `pieces` join to the text. */
interface Tokens {
  ids: number[];
  shown: string[];
  pieces: string[];
  typed: number;
  ended: boolean;
  turns: [start: number, stop: number][];
}

type Named = { id: number; name: string };

interface Search {
  exact: Named | null;
  spaced: Named | null;
  pieces: Named[];
  matches: Named[];
}

interface Call {
  operation: string;
  arguments: Record<string, Json>;
  file?: string; // the form of the file that it is to give
  outlasts?: boolean; // only Stop or an urgent one cancels it
  isUrgent?: boolean;
}

/** Empty while it is awaited. An error that `lasts` would come again. */
interface Answer<Value> {
  value?: Value;
  warnings?: string[];
  error?: string;
  lasts?: boolean;
}

/** A token, where it stood, and its neighbours there. */
interface Anchor {
  position: number;
  token: string;
  before: string[];
  after: string[];
  isWritten: boolean;
}

type AblatedTo = "zero" | "mean" | "source";
type Source = { source: Json; sourceText?: string };
type AblateChange = { kind: "Ablate"; layer: string; to?: AblatedTo } & Partial<Source>;
type MaskChange = { kind: "Mask"; layer: string; sources: Anchor };
type PatchChange = {
  kind: "Patch";
  layer: number;
  part?: string;
  source_position: number;
} & Source;
type SteerChange = { kind: "Steer"; layer: number; toward: string; strength?: number };
type Change = AblateChange | MaskChange | PatchChange | SteerChange;

/** It acts `at` a token, or without one at all. With `isOnward` it also acts at every later one. */
interface Edit {
  change: Change;
  at: Anchor | null;
  model: string;
  isChat: boolean;
  isOn: boolean;
  isOnward: boolean;
}

/** An edit in force, from `position` on. It says what it sends for a text of some ids. */
interface Placed {
  position: number;
  isOfEdge: boolean;
  sentFor: (ids: number[]) => Json[];
}

/** `intended` is the text with the phrase, and `asFound` the edits that the steering tried. */
interface Steered {
  found: Steering;
  warnings: string[];
  prompt: Json;
  intended: number[];
  asFound: Json[];
}

/** What has become of an edit in the present text. */
interface Standing {
  edit: Edit;
  title: string;
  placed?: Placed;
  steered?: Steered;
  movedFrom?: number;
  isAwaited?: boolean;
  whyNot?: string;
  failure?: Answer<unknown>;
}

/** A reply keeps the model and the system prompt that it is of, and `marks` that say how. */
type Turn = { role: string; content: string; model?: string; system?: string; marks?: string[] };

/**
 * Written `by` a model's identity, `under` edits of these titles: all of it, unless it `isMixed`.
 */
interface Writing {
  ids: number[];
  by: string;
  model: string;
  under: string[];
  isMixed: boolean;
  temperature: number;
  system: string;
  prefill: string;
}

/**
 * All of it is in the address. A position or a layer of -1, or a count of 0, has not been chosen.
 */
interface State extends Look {
  prompt: string;
  continued: Writing;
  isChat: boolean;
  system: string;
  turns: Turn[];
  prefill: string;
  reply: Writing;
  temperature: number;
  length: number;
  method: string;
  compares: boolean;
  compared: string[];
  followedIn: string; // the model whose ids they are
  topK: number;
  wordsOnly: boolean;
  layer: number;
  position: number;
  showsEnd: boolean;
  tab: string;
  effect: string;
  head: string;
  edits: Edit[];
  shows: string;
  hasSecond: boolean;
  second: string;
  secondPosition: number;
  pairView: string;
  part: string;
  patchMeasure: string;
  topEdges: number;
}

/** The whole text, as this model's tokens. */
interface Spelt {
  about: About;
  tokens: Tokens;
}

interface Chosen {
  layer: number;
  position: number;
}

/** What every view is drawn from. `edits` are those in force. */
interface Scene extends Spelt, Chosen {
  standings: Standing[];
  edits: Placed[];
  look: Look;
}
