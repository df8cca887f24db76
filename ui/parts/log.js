// A task's output, as it is written.

import {pathTo, pieces, send} from "../core/api.js";
import {h} from "../core/dom.js";
import {queryString} from "../core/route.js";
import {use} from "../core/source.js";
import {card, problem} from "./basics.js";
import {filter} from "./table.js";

const FIRST_LINES = 1_000;
/** The oldest text is dropped past this many characters. */
const LONGEST = 400_000;
/** Text is laid out in blocks of about this size, so that a new line does not cost a layout of all. */
const BLOCK = 8_000;
const AGAIN_AFTER = 2_000;

/**
 * Without a terminal's colours and movements.
 * @param {string} text
 */
export function plainText(text) {
  // biome-ignore lint/suspicious/noControlCharactersInRegex: those are what it removes
  return text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "");
}

/** It keeps to the end, unless the reader has scrolled away from it. */
class Pane {
  element = Object.assign(document.createElement("pre"), {
    className: "output log",
    tabIndex: 0,
    role: "log",
    ariaLabel: "Log",
    ariaLive: "off",
  });
  #length = 0;
  #unshown = "";
  #isAtEnd = true;

  constructor() {
    const {element} = this;
    element.onscroll = () => {
      this.#isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    };
    // The first text can come before the pane is in the page.
    new ResizeObserver(() => this.#keepUp()).observe(element);
  }

  #keepUp() {
    if (this.#isAtEnd) this.element.scrollTop = this.element.scrollHeight;
  }

  clear() {
    this.element.replaceChildren();
    [this.#length, this.#unshown] = [0, ""];
  }

  /** @param {string} text */
  append(text) {
    if (!this.#unshown) requestAnimationFrame(() => this.#show());
    this.#unshown = (this.#unshown + text).slice(-LONGEST);
  }

  #show() {
    const {element} = this;
    const text = plainText(this.#unshown);
    this.#unshown = "";
    if (!text) return;
    const last = element.lastElementChild;
    const tail = last?.textContent ?? "";
    const isOpen = last && (tail.length < BLOCK || (!tail.endsWith("\n") && tail.length < LONGEST));
    (isOpen ? last : element.appendChild(document.createElement("div"))).append(text);
    this.#length += text.length;
    while (this.#length > LONGEST && element.childElementCount > 1) {
      this.#length -= element.firstElementChild?.textContent?.length ?? 0;
      element.firstElementChild?.remove();
    }
    this.#keepUp();
  }
}

/**
 * @param {Api.Allocation} allocation
 * @param {string} task
 */
export function logCard(allocation, task) {
  const stream = filter("stream", "Stream", [
    ["", "Both streams"],
    ["Stdout", "Standard output"],
    ["Stderr", "Standard error"],
  ]);
  if (!allocation.status.acknowledged) return card("Log", h("pre.output.log"));
  const path =
    pathTo("allocations", allocation, "log") +
    queryString({task, stream: stream.value, follow: "true", tailLines: FIRST_LINES});
  const status = allocation.status.tasks?.find((it) => it.name === task);
  const hasEnded =
    ["Succeeded", "Failed", "Stopped"].includes(status?.state ?? "") ||
    !["Pending", "Running"].includes(allocation.status.phase);
  /** @type {import("../core/source.js").Source<Pane>} */
  const {value, error} = use(path, "", async (source, signal) => {
    const response = await send(path, {signal});
    const pane = source.value ?? new Pane();
    // The pane shows only the log's end, so that is read anew.
    pane.clear();
    source.set(pane);
    for await (const piece of pieces(response)) pane.append(piece);
    return hasEnded ? 3_600_000 : AGAIN_AFTER;
  });
  const kept = !value?.element.firstChild && !stream.value && status?.lastOutput;
  const pane = kept ? h("pre.output.log", plainText(kept)) : (value?.element ?? h("pre.output.log"));
  return card("Log", [error && problem(`cannot follow the log: ${error.message}`), pane], stream.control);
}
