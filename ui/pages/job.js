// One job: its groups, rollout, allocations, versions and events.

import {ApiError, get, pathOf, pathTo} from "../core/api.js";
import {h} from "../core/dom.js";
import {count, sum} from "../core/format.js";
import {poll, watchAll} from "../core/live.js";
import {href, route} from "../core/route.js";
import {CPU, MEMORY, reservedBy} from "../model/capacity.js";
import {changes} from "../model/changes.js";
import {isLauncher, isPerNode, JOB_LABEL, ofJob, ofRollout, runsToCompletion} from "../model/standing.js";
import {differ, fallbackOf, isStable, versionsOf} from "../model/versions.js";
import {yaml} from "../model/yaml.js";
import {restartJob, scale, startJob, stopJob, undo} from "../parts/actions.js";
import {allocationList} from "../parts/allocation-list.js";
import {ago, badge, button, card, fromNow, heading, link, loaded, muted, pairs, tabs, tag} from "../parts/basics.js";
import {diagnosis} from "../parts/diagnosis.js";
import {diff} from "../parts/diff.js";
import {rolloutCard, slots} from "../parts/progress.js";
import {table} from "../parts/table.js";
import {eventTimeline} from "../parts/timeline.js";
import {edit} from "./apply.js";
import {jobList} from "./jobs.js";
import {subjectPage} from "./subject.js";

/** @import {Version} from "../model/versions.js" */

/**
 * The rollout of the present version, until it has succeeded.
 * @param {Api.Job} job
 */
function rollout(job) {
  if (runsToCompletion(job.spec.type) || job.spec.stop) return undefined;
  const path = pathOf("deployments", job.metadata.namespace, `${job.metadata.name}-v${job.status.version}`);
  /** @type {(signal: AbortSignal) => Promise<Api.Deployment | null>} */
  const load = (signal) =>
    get(path, signal).catch((error) => (ApiError.of(error).code === 404 ? null : Promise.reject(error)));
  const {value} = poll(path, 2_000, load, job.metadata.resourceVersion);
  return value && value.status.phase !== "Successful" && rolloutCard(value);
}

/** @param {Api.Job} job */
function groups(job) {
  const {spec, status} = job;
  /** @param {Api.Group} group */
  const size = (group) =>
    [CPU, MEMORY].map(({of, format}) => format(sum(group.tasks, (task) => of(reservedBy(task))))).join(" · ");
  /** @type {(import("../parts/table.js").Column<Api.Group> | false)[]} */
  const columns = [
    {title: "Group", cell: (group) => h("strong", group.name)},
    !isLauncher(spec) && {
      title: "Slots",
      cell: (group) => slots(job, status.groups?.filter((it) => it.name === group.name) ?? []),
    },
    {title: "Tasks", minor: true, cell: (group) => h("span.wraps", group.tasks.map((task) => task.name).join(", "))},
    {title: "Each reserves", minor: true, cell: size},
    !isPerNode(spec.type) && {
      title: "",
      cell: (group) =>
        h(
          "div.actions",
          button("Scale", () => scale(job, group)),
        ),
    },
  ];
  return h(
    "section.card",
    {key: "groups", "aria-label": "Groups"},
    table(columns, spec.groups, (group) => group.name),
  );
}

/**
 * @param {Api.Job} job
 * @param {Version[]} versions
 */
function history(job, versions) {
  /**
   * @param {Version} version
   * @param {number} at
   */
  const entry = (version, at) => {
    const [{spec, metadata, rollout}, earlier] = [version, versions[at + 1]];
    const marks = [spec.version === job.status.version && tag("current"), isStable(version) && tag("stable")];
    const back = differ(spec.job, job.spec) && button(`Go back to version ${spec.version}`, () => undo(job, version));
    return h(
      "li",
      {key: metadata.uid},
      h(
        "div.status",
        h("h3", `Version ${spec.version}`),
        rollout && badge(ofRollout(rollout)),
        marks,
        muted(ago(metadata.creationTimestamp)),
        h("div.actions", back),
      ),
      earlier
        ? diff(changes(earlier.spec.job, spec.job, "spec"))
        : muted(spec.version === 1 ? "The first version." : "The oldest version that is kept."),
    );
  };
  return h("ol.versions", versions.map(entry));
}

/** @param {Api.Job} job */
function manifest({metadata: {name, namespace, labels, annotations}, spec}) {
  // Those under drover.dev are notes of Drover's own.
  const own = Object.entries(annotations ?? {}).filter(([key]) => !key.startsWith("drover.dev/"));
  const metadata = {
    name,
    namespace,
    ...(labels && {labels}),
    ...(own.length > 0 && {annotations: Object.fromEntries(own)}),
  };
  const text = `${yaml({apiVersion: "drover.dev/v1", kind: "Job", metadata, spec})}\n`;
  return card(
    "Manifest",
    h("pre.manifest", {tabindex: 0}, text),
    button("Edit", () => edit(text)),
  );
}

/** @param {Api.Job} job */
function show(job) {
  const {metadata, spec, status} = job;
  const {name, namespace = ""} = metadata;
  const tab = route().query.tab ?? "";
  const cue = `${status.version} ${status.stableVersion} ${ofJob(job).label}`;
  const versions = poll(
    pathTo("jobs", job, "versions"),
    tab === "versions" ? 4_000 : 30_000,
    (signal) => versionsOf(job, signal),
    cue,
  );
  const fallback = versions.value && fallbackOf(job, versions.value);
  const parent = metadata.labels?.["drover.dev/parent"];
  const content = () => {
    if (tab === "versions")
      return card(
        "Versions",
        loaded(versions, (all) => history(job, all)),
        versions.value && muted(`${count(versions.value.length, "version")} kept`),
      );
    if (tab === "manifest") return manifest(job);
    if (tab === "events") {
      /** @type {import("../core/source.js").Source<Map<string, Api.Event>>} */
      const events = watchAll(pathOf("events", namespace), {labelSelector: `${JOB_LABEL}=${name}`});
      return card(
        "Events",
        loaded(events, (all) => eventTimeline(all.values())),
      );
    }
    return isLauncher(spec)
      ? jobList(namespace, name)
      : allocationList({namespace, job: name, showsEnded: runsToCompletion(spec.type)});
  };
  return [
    heading({
      title: name,
      above: [h("a", {href: href(["jobs"])}, "Jobs"), ` / ${namespace}`],
      beside: badge(ofJob(job)),
      below: [
        `${spec.type} job · version ${status.version} · created `,
        ago(metadata.creationTimestamp),
        parent && [" by ", link("jobs", namespace, parent)],
        status.schedule?.next && [" · next run ", fromNow(status.schedule.next)],
      ],
      actions: [
        fallback && button("Undo", () => undo(job, fallback)),
        !isLauncher(spec) && !spec.stop && button("Restart", () => restartJob(job)),
        spec.stop ? button("Start", () => startJob(job), "primary") : button("Stop", () => stopJob(job)),
      ],
    }),
    pairs(metadata.labels),
    diagnosis("jobs", job),
    rollout(job),
    groups(job),
    tabs("tab", tab, [
      ["", isLauncher(spec) ? "Runs" : "Allocations"],
      ["versions", "Versions"],
      ["events", "Events"],
      ["manifest", "Manifest"],
    ]),
    content(),
  ];
}

/**
 * @param {string} namespace
 * @param {string} name
 */
export function jobPage(namespace, name) {
  return subjectPage("job", namespace, name, show);
}
