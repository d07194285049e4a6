/** Requests to the server, with its token. */

const STORED_TOKEN = "lexframe-token";
let token = new URLSearchParams(location.search).get("token") ?? "";

export class Refusal extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if the server was not reached
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * A restarted server has a new token. If another tab has been given that, this one takes it too.
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 */
export async function send(path, body, signal) {
  const used = token;
  const headers = {
    Authorization: `Bearer ${encodeURIComponent(used)}`,
    "Content-Type": "application/json",
  };
  const sent = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(`api/${path}`, { headers, signal, ...sent }).catch(() => {
    throw new Refusal("The server does not answer. Start `lexframe serve` again.", 0);
  });
  if (response.ok) {
    localStorage.setItem(STORED_TOKEN, used);
    return response;
  }
  const stored = localStorage.getItem(STORED_TOKEN);
  if (response.status === 401 && stored && stored !== used) {
    useToken(stored);
    return send(path, body, signal);
  }
  if (response.status === 401) dispatchEvent(new Event("tokenrefused"));
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(error ?? `The server answered ${response.status}. Try again.`, response.status);
}

/** @param {string} given a token, or an address that holds one */
export function useToken(given) {
  token = given.match(/token=([\w-]+)/)?.[1] ?? given.trim();
  localStorage.setItem(STORED_TOKEN, token);
  history.replaceState(null, "", `?token=${encodeURIComponent(token)}${location.hash}`);
  dispatchEvent(new Event("tokenchanged"));
}
