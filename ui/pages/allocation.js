// All allocations, and one with its tasks, usage, log and events.

import {pathTo} from "../core/api.js";
import {h} from "../core/dom.js";
import {sentence} from "../core/format.js";
import {href, queryString, route} from "../core/route.js";
import {reservedBy} from "../model/capacity.js";
import {JOB_LABEL, ofAllocation, ofTask, shouldRun} from "../model/standing.js";
import {restartAllocation, stopAllocation} from "../parts/actions.js";
import {allocationList} from "../parts/allocation-list.js";
import {ago, badge, button, card, empty, facts, heading, link, muted, tabs, tag} from "../parts/basics.js";
import {diagnosis} from "../parts/diagnosis.js";
import {logCard} from "../parts/log.js";
import {table} from "../parts/table.js";
import {timeline} from "../parts/timeline.js";
import {usageCard} from "../parts/usage.js";
import {subjectPage} from "./subject.js";

/** @param {import("../core/scope.js").Scope} scope */
export function allocationsPage({namespace}) {
  return [heading({title: "Allocations"}), allocationList({namespace})];
}

/**
 * @param {Api.Allocation} allocation
 * @param {Api.Task} task
 */
function statusOf({status}, task) {
  return status.tasks?.find((it) => it.name === task.name);
}

/** @param {Api.Allocation} allocation */
function tasks(allocation) {
  /** @type {import("../parts/table.js").Column<Api.Task>[]} */
  const columns = [
    {title: "Task", cell: (task) => [h("strong", task.name), task.lifecycle && tag(task.lifecycle.hook)]},
    {title: "State", cell: (task) => badge(ofTask(statusOf(allocation, task)?.state))},
    {title: "Driver", minor: true, cell: (task) => task.driver},
    {title: "Restarts", cell: (task) => statusOf(allocation, task)?.restarts ?? 0},
    {title: "Last exit", minor: true, cell: (task) => statusOf(allocation, task)?.exitCode ?? muted("–")},
  ];
  return h(
    "section.card",
    {key: "tasks", "aria-label": "Tasks"},
    table(columns, allocation.spec.group.tasks, (task) => task.name),
  );
}

/** @param {Api.Allocation} allocation */
function checks({status}) {
  /** @param {NonNullable<typeof status.checks>[0]} check */
  const row = ({name, passing, since, message}) =>
    h(
      "li",
      h(
        "p.status",
        h("strong", name),
        badge(passing ? {tone: "good", label: "Passing"} : {tone: "bad", label: "Failing"}),
        muted(ago(since)),
      ),
      !passing && message && h("p", sentence(message)),
    );
  return status.checks && card("Checks", h("ul.body", status.checks.map(row)));
}

/** @param {Api.Allocation} allocation */
function events({metadata, spec, status}) {
  const placed = {
    time: metadata.creationTimestamp,
    title: "Placed",
    text: `on node ${spec.nodeName}`,
    isWarning: false,
  };
  const ofTasks = (status.tasks ?? []).flatMap(({name, events = []}) =>
    events.map(({time, type, message}) => ({
      time,
      title: type,
      note: name,
      text: message,
      isWarning: /Failed|Restarting|OutOfMemory|Unknown|Deadline|TimedOut|Unhealthy/.test(type),
    })),
  );
  return card("Timeline", timeline([placed, ...ofTasks]));
}

/** @param {Api.Allocation} allocation */
function show(allocation) {
  const {metadata, spec} = allocation;
  const {name, namespace} = metadata;
  const all = spec.group.tasks;
  const task = all.find((it) => it.name === route().query.task) ?? all.find((it) => !it.lifecycle) ?? all[0];
  const isRunning = statusOf(allocation, task)?.state === "Running" && allocation.status.phase !== "Lost";
  const usagePath = pathTo("allocations", allocation, "usage") + queryString({task: task.name});
  const summary = facts([
    ["Job", link("jobs", namespace, metadata.labels?.[JOB_LABEL] ?? "")],
    ["Node", link("nodes", "", spec.nodeName)],
    ["Group", `${spec.group.name}, slot ${spec.index}`],
    ["Version", spec.jobVersion],
    [
      "Ports",
      Object.entries(spec.ports ?? {})
        .map((port) => port.join(" "))
        .join(", "),
    ],
    ["Created", ago(metadata.creationTimestamp)],
  ]);
  return [
    heading({
      title: name,
      above: [h("a", {href: href(["allocations"])}, "Allocations"), ` / ${namespace}`],
      beside: [badge(ofAllocation(allocation)), spec.canary && tag("canary")],
      actions: shouldRun(allocation) && [
        button("Restart", () => restartAllocation(allocation)),
        button("Stop", () => stopAllocation(allocation)),
      ],
    }),
    diagnosis("allocations", allocation),
    h("section.card", {key: "facts"}, summary),
    h(
      "div.columns",
      h(
        "div.stack",
        tasks(allocation),
        all.length > 1 &&
          tabs(
            "task",
            task.name,
            all.map((it) => [it.name, it.name]),
          ),
        isRunning
          ? usageCard(usagePath, reservedBy(task), "reserved")
          : card("Usage", empty(`${task.name} is not running`)),
      ),
      h("div.stack.side", checks(allocation), events(allocation)),
    ),
    logCard(allocation, task.name),
  ];
}

/**
 * @param {string} namespace
 * @param {string} name
 */
export function allocationPage(namespace, name) {
  return subjectPage("allocation", namespace, name, show);
}
