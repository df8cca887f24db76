// What applying some manifests would do.

import {h} from "../core/dom.js";
import {count, number, sentence, words} from "../core/format.js";
import {badge, link, muted} from "./basics.js";
import {diff} from "./diff.js";

/** @import {Tone} from "../model/standing.js" */

const MOST_NODES = 6;
/** @type {Record<Api.ObjectChange["action"], Tone>} */
const ACTIONS = {Create: "good", Update: "busy", Unchanged: "idle"};
/** @type {["create" | "replace" | "inPlace" | "stop" | "unplaced" | "unchanged", string, Tone][]} */
const FATES = [
  ["create", "created", "good"],
  ["replace", "replaced", "busy"],
  ["inPlace", "changed in place", "busy"],
  ["stop", "stopped", "warn"],
  ["unplaced", "left unplaced", "bad"],
  ["unchanged", "unchanged", "idle"],
];

/** @param {Api.GroupChange} group */
function groupChange(group) {
  const fates = FATES.filter(([fate]) => group[fate] > 0).map(([fate, text, tone]) =>
    badge({tone, label: `${number(group[fate])} ${text}`}),
  );
  const nodes = Object.entries(group.nodes).map(([node, added]) => `${node} (${number(added)})`);
  return h(
    "li",
    h(
      "p.status",
      h("span", "Group ", h("strong", group.name)),
      fates,
      group.canaries > 0 && muted(`${number(group.canaries)} as canaries first`),
    ),
    nodes.length > 0 &&
      h("p.muted", `On ${nodes.length > MOST_NODES ? count(nodes.length, "node") : nodes.join(", ")}`),
    group.reason && h("p", `${words(group.reason)}: ${group.message}`),
    group.nearestMiss && h("p.muted", sentence(`nearest miss: ${group.nearestMiss}`)),
  );
}

/** @param {Api.JobChange | undefined} job */
function jobChange(job) {
  return job && h("ul.fates", job.groups.map(groupChange));
}

/**
 * @param {Api.Forecast} forecast
 * @param {Set<Api.ObjectChange>} applied
 */
export function forecastList({objects, jobs, restarts = [], isPartial}, applied) {
  /**
   * @param {Api.ObjectChange} object
   * @param {Api.JobChange} job
   */
  const isOf = (object, job) => object.kind === "Job" && object.namespace === job.namespace && object.name === job.name;
  /** @param {Api.ObjectChange} object */
  const entry = (object) => {
    const {kind, namespace, name, action, fields} = object;
    const isLinked = kind === "Job" && (action !== "Create" || applied.has(object));
    const standing = applied.has(object)
      ? badge({tone: "good", label: "Applied"})
      : badge({tone: ACTIONS[action], label: action});
    const title = h("h3", `${kind} `, isLinked ? link("jobs", namespace, name) : name);
    return h(
      "li",
      h("div.status", title, namespace && muted(`in ${namespace}`), standing),
      diff(fields),
      jobChange(jobs.find((job) => isOf(object, job))),
    );
  };
  /** @param {Api.JobChange} job */
  const bystander = (job) =>
    h(
      "li",
      h(
        "div.status",
        h("h3", "Job ", link("jobs", job.namespace, job.name)),
        badge({tone: "warn", label: "Loses allocations"}),
      ),
      jobChange(job),
    );
  return h(
    "ol.versions",
    objects.map(entry),
    jobs.filter((job) => !objects.some((object) => isOf(object, job))).map(bystander),
    restarts.map(({namespace, job, group, allocations, unsupplied, sources}) =>
      h(
        "li",
        h(
          "div.status",
          h("h3", "Job ", link("jobs", namespace, job)),
          allocations > 0 && badge({tone: "busy", label: `${number(allocations)} restarted in place`}),
          unsupplied > 0 && badge({tone: "bad", label: `${number(unsupplied)} could not start again`}),
        ),
        h("p.muted", `In group ${group}, for ${sources.join(", ")}`),
      ),
    ),
    isPartial && h("li.muted", "The planners ran out of time, so these counts are only the beginning."),
  );
}
