// What nodes have, and what is reserved of it.

import {get} from "../core/api.js";
import {bytesOf, cpu, memory, millicoresOf} from "../core/format.js";
import {poll} from "../core/live.js";

/**
 * @typedef {object} Measure
 * @property {string} title
 * @property {string} noun
 * @property {(amounts: Api.Amounts) => number} of
 * @property {"bytes" | "millicores"} share
 * @property {(amount: number) => string} format
 */
/** @typedef {Map<string, Api.Reservation>} Reservations */

/** @type {Measure} */
export const CPU = {
  title: "CPU",
  noun: "CPU",
  of: (amounts) => millicoresOf(amounts.cpu),
  share: "millicores",
  format: cpu,
};
/** @type {Measure} */
export const MEMORY = {
  title: "Memory",
  noun: "memory",
  of: (amounts) => bytesOf(amounts.memory),
  share: "bytes",
  format: memory,
};

/** What QEMU needs besides its guest's memory. */
const EMULATOR_BYTES = 192 * 2 ** 20;

/**
 * @param {Api.Task} task
 * @returns {Api.Amounts}
 */
export function reservedBy({driver, resources}) {
  return {
    cpu: resources.cores ? String(resources.cores) : resources.cpu,
    memory: driver === "qemu" ? `${bytesOf(resources.memory) + EMULATOR_BYTES}B` : resources.memory,
  };
}

/**
 * By node.
 * @param {import("../core/scope.js").Scope} scope
 * @returns {Reservations | undefined}
 */
export function useReservations(scope) {
  if (!scope.seesAll) return undefined;
  const path = "/drover/v1/reservations";
  return poll(path, 3_000, async (signal) => new Map(Object.entries(await get(path, signal)))).value;
}
