// The changes that an operator can make. Each sends what the command of its name does.

import {call, pathTo} from "../core/api.js";
import {h} from "../core/dom.js";
import {queryString} from "../core/route.js";
import {changes} from "../model/changes.js";
import {runsToCompletion} from "../model/standing.js";
import {revert} from "../model/versions.js";
import {confirm, field} from "./dialog.js";
import {diff} from "./diff.js";

/**
 * @param {string} plural
 * @param {Api.Resource} object
 * @param {object} spec
 * @param {{title: string, text: string, verb: string, outcome: string, isDangerous?: boolean}} words
 */
function confirmPatch(plural, object, spec, {text, outcome, ...question}) {
  const act = async () => {
    await call("PATCH", pathTo(plural, object), {metadata: {uid: object.metadata.uid}, spec});
    return outcome;
  };
  confirm({...question, body: h("p", text), act});
}

/**
 * @param {Api.Job} job
 * @param {Api.Group} group
 */
export function scale(job, group) {
  const title = `${job.metadata.name} / ${group.name}`;
  confirm({
    title: `Scale ${title}`,
    body: field("Count", {
      name: "count",
      type: "number",
      min: 0,
      max: 100_000,
      required: true,
      value: group.count ?? 1,
    }),
    verb: "Scale",
    act: async (form) => {
      const replicas = Number(form.get("count"));
      await call("PATCH", pathTo("jobs", job, "scale") + queryString({group: group.name}), {spec: {replicas}});
      return `${title} is scaled to ${replicas}`;
    },
  });
}

/** @param {Api.Job} job */
export function stopJob(job) {
  const {name} = job.metadata;
  const text = "All of its allocations stop. The job stays, and can be started again.";
  confirmPatch(
    "jobs",
    job,
    {stop: true},
    {title: `Stop ${name}?`, text, verb: "Stop", outcome: `${name} is stopping`, isDangerous: true},
  );
}

/** @param {Api.Job} job */
export function startJob(job) {
  const {name} = job.metadata;
  const text = "It starts again as it was when it was stopped.";
  confirmPatch(
    "jobs",
    job,
    {stop: false},
    {title: `Start ${name}?`, text, verb: "Start", outcome: `${name} is starting`},
  );
}

/** @param {Api.Job} job */
export function restartJob(job) {
  const {name} = job.metadata;
  const text = runsToCompletion(job.spec.type)
    ? "A new run begins, and the slots that have succeeded run again."
    : "A new version replaces every allocation, at the pace of a rollout.";
  const spec = {restartedAt: new Date().toISOString(), stop: false};
  confirmPatch("jobs", job, spec, {title: `Restart ${name}?`, text, verb: "Restart", outcome: `${name} is restarting`});
}

/**
 * @param {Api.Job} job
 * @param {import("../model/versions.js").Version} version
 */
export function undo(job, version) {
  const [{name}, number] = [job.metadata, version.spec.version];
  const present = {...job.spec, stop: false, groups: job.spec.groups.map(({count: _, ...group}) => group)};
  confirm({
    title: `Take ${name} back to version ${number}?`,
    body: [
      h("p", "That makes a new version. A count that a later version brought goes back too, and any other stays."),
      diff(changes(present, version.spec.job, "spec")),
    ],
    verb: "Undo",
    act: async () => {
      await revert(job, version);
      return `${name} is going back to version ${number}`;
    },
  });
}

const ORDERS = {
  Promote: {spec: {promoted: true}, past: "promoted", text: "The canaries take over their slots, and the rest follow."},
  Pause: {spec: {paused: true}, past: "paused", text: "Nothing more is replaced, and the progress deadline is held."},
  Resume: {spec: {paused: false}, past: "resumed", text: "It goes on replacing allocations."},
  Reject: {
    spec: {cancelled: true},
    past: "rejected",
    text: "The rollout is cancelled where it is, and its canaries stop. The job does not go back.",
  },
};

/**
 * @param {Api.Deployment} rollout
 * @param {keyof typeof ORDERS} verb
 */
export function steer(rollout, verb) {
  const [{spec, past, text}, {version}] = [ORDERS[verb], rollout.spec];
  const words = {title: `${verb} version ${version}?`, text, verb, outcome: `Version ${version} is ${past}`};
  confirmPatch("deployments", rollout, spec, {...words, isDangerous: verb === "Reject"});
}

/** @param {Api.Allocation} allocation */
export function stopAllocation(allocation) {
  const {name} = allocation.metadata;
  const words = {title: `Stop ${name}?`, text: "Its tasks stop, and its slot gets a new allocation.", verb: "Stop"};
  confirmPatch(
    "allocations",
    allocation,
    {desired: "Stop"},
    {...words, outcome: `${name} is stopping`, isDangerous: true},
  );
}

/** @param {Api.Allocation} allocation */
export function restartAllocation(allocation) {
  const [{name}, restartRequests] = [allocation.metadata, (allocation.spec.restartRequests ?? 0) + 1];
  const words = {
    title: `Restart ${name}?`,
    text: "Its main tasks and sidecars restart where they are.",
    verb: "Restart",
  };
  confirmPatch("allocations", allocation, {restartRequests}, {...words, outcome: `${name} is restarting`});
}

/** @param {Api.Node} node */
export function cordon(node) {
  const {name} = node.metadata;
  const words = {title: `Cordon ${name}?`, text: "It gets no new work, and keeps what it has.", verb: "Cordon"};
  confirmPatch("nodes", node, {unschedulable: true}, {...words, outcome: `${name} is cordoned`});
}

/** @param {Api.Node} node */
export function uncordon(node) {
  const {name} = node.metadata;
  const words = {
    title: `Uncordon ${name}?`,
    text: "That ends its cordon and its drain, so it gets work again.",
    verb: "Uncordon",
  };
  confirmPatch("nodes", node, {unschedulable: false, drain: null}, {...words, outcome: `${name} is uncordoned`});
}

/** @param {Api.Node} node */
export function drain(node) {
  const {name} = node.metadata;
  confirm({
    title: `Drain ${name}?`,
    body: [
      h("p", "Its services move away, and batch work may finish. What is left at the deadline is stopped."),
      field("Deadline", {name: "deadline", required: true, value: "1h"}),
      field("Leave system jobs running", {name: "ignoreSystemJobs", type: "checkbox"}),
    ],
    verb: "Drain",
    isDangerous: true,
    act: async (form) => {
      const drain = {deadline: form.get("deadline"), ignoreSystemJobs: form.has("ignoreSystemJobs"), byAgent: false};
      await call("PATCH", pathTo("nodes", node), {spec: {drain}});
      return `${name} is draining`;
    },
  });
}
