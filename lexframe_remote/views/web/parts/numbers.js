/** Numbers as the page writes them. */

/** @param {Maybe | undefined} value */
export function decimal(value, digits = 3) {
  return value == null ? "-" : value.toFixed(digits);
}

/** A small one has an exponent, and is never "0.000". @param {Maybe | undefined} value */
export function probability(value) {
  return value && Math.abs(value) < 9.5e-4 ? value.toExponential(0) : decimal(value);
}

/** @param {number} value */
export function signed(value, digits = 2) {
  const size = Math.abs(value).toFixed(digits);
  return Number(size) ? `${value < 0 ? "-" : "+"}${size}` : size;
}

/** The largest size among them, or 0. @param {(Maybe | undefined)[]} values */
export function largestOf(values) {
  return values.reduce(
    (/** @type {number} */ most, each) => Math.max(most, Math.abs(each ?? 0)),
    0,
  );
}

/**
 * @param {number} index
 * @param {number} count
 */
export function within(index, count) {
  return Math.max(0, Math.min(index, count - 1));
}

/** @param {number} start @param {number} stop */
export function range(start, stop) {
  return Array.from({ length: stop - start }, (_, n) => start + n);
}
