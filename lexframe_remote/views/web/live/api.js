/** Requests to the server, with its token. */

import { recall, store } from "./storage.js";

/** Several servers may share a proxy's site, each under a path of its own. */
const STORED_TOKEN = `lexframe-token ${location.pathname}`;
/** The server's own words for these are for programs. @type {Record<number, string>} */
const IN_PLAIN_WORDS = {
  0: "The server does not answer. Start it again, by `lexframe serve` or `frame.serve()`.",
  401: "The server does not know this page's token. Give its new address above.",
};
let token = new URLSearchParams(location.search).get("token") ?? "";

export class Refusal extends Error {
  /**
   * @param {number} status 0 if the server was not reached
   * @param {string} [cause] as the server gave it. A proxy gives none.
   */
  constructor(status, cause) {
    const ofProxy = `A proxy answered ${status}: the server has ended, or took too long. A first calibration goes on where it was.`;
    super(IN_PLAIN_WORDS[status] ?? cause ?? ofProxy);
    this.status = status;
  }
}

/**
 * A restarted server has a new token. If another tab has been given that, this one takes it too.
 * @param {string} path
 * @param {object} [body]
 * @param {{signal: AbortSignal, name: string}} [question] by which it can be withdrawn
 * @returns {Promise<Response>}
 */
export async function send(path, body, question) {
  const used = token;
  const headers = {
    "LexFrame-Token": encodeURIComponent(used),
    "Content-Type": "application/json",
    ...(question && { "LexFrame-Question": question.name }),
  };
  const sent = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const options = { headers, signal: question?.signal, keepalive: path === "withdraw", ...sent };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Refusal(0);
  });
  if (response.ok) {
    store(STORED_TOKEN, used);
    return response;
  }
  // A site that frames the page must bring the token itself.
  const stored = window === top && recall(STORED_TOKEN);
  if (response.status === 401 && stored && stored !== used) {
    useToken(stored);
    return send(path, body, question);
  }
  if (response.status === 401) dispatchEvent(new Event("tokenrefused"));
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(response.status, error);
}

/** @param {string} given a token, or an address that holds one */
export function useToken(given) {
  token = given.match(/token=([\w-]+)/)?.[1] ?? given.trim();
  store(STORED_TOKEN, token);
  history.replaceState(null, "", `?token=${encodeURIComponent(token)}${location.hash}`);
  dispatchEvent(new Event("tokenchanged"));
}
