// How an object stands, in a word and a colour.

import {sum, words} from "../core/format.js";

/** @typedef {"good" | "busy" | "warn" | "bad" | "idle"} Tone */
/** @typedef {{tone: Tone, label: string, detail?: string}} Standing */

export const JOB_LABEL = "drover.dev/job";

/**
 * What holds a group back is worth a warning, unless it is worse or passes by itself.
 * @type {Record<string, Tone>}
 */
const HINDRANCES = {BackingOff: "bad", RolloutFailed: "bad", WriteRefused: "bad", Stopping: "busy", Outdated: "busy"};

/**
 * @param {{conditions?: Api.Condition[]}} status
 * @param {string} type
 */
function condition(status, type) {
  return status.conditions?.find((it) => it.type === type);
}

/**
 * @param {{conditions?: Api.Condition[]}} status
 * @param {string} type
 */
export function holds(status, type) {
  return condition(status, type)?.status === "True";
}

/** @param {Api.JobSpec["type"]} type */
export function runsToCompletion(type) {
  return type === "batch" || type === "sysbatch";
}

/** @param {Api.JobSpec["type"]} type */
export function isPerNode(type) {
  return type === "system" || type === "sysbatch";
}

/** @param {Api.JobSpec} spec */
export function isLauncher(spec) {
  return Boolean(spec.periodic || spec.parameterized);
}

/** @param {Standing} standing */
export function needsAttention({tone}) {
  return tone === "bad" || tone === "warn";
}

/**
 * @param {Api.Job} job
 * @returns {Standing}
 */
export function ofJob({metadata, spec, status}) {
  const groups = status.groups ?? [];
  if (metadata.deletionTimestamp) return {tone: "idle", label: "Deleting"};
  if (spec.stop) return {tone: "idle", label: status.phase === "Stopped" ? "Stopped" : "Stopping"};
  if (status.phase === "Failed") return {tone: "bad", label: "Failed", detail: condition(status, "Failed")?.message};
  if (status.phase === "Complete") return {tone: "idle", label: "Complete"};
  if (isLauncher(spec)) {
    const ready = condition(status, "Ready");
    if (ready?.status === "False")
      return {tone: "bad", label: words(ready.reason || "NotReady"), detail: ready.message};
    if (ready?.reason) return {tone: "warn", label: words(ready.reason), detail: ready.message};
    return {tone: "good", label: spec.periodic ? "Scheduled" : "Dispatchable"};
  }
  if (holds(status, "Ready")) return {tone: "good", label: runsToCompletion(spec.type) ? "Running" : "Healthy"};
  const held = groups.find((group) => group.unplaced > 0 || group.failed > 0) ?? groups.find((group) => group.reason);
  if (held?.reason) {
    const tone = held.unplaced > 0 || held.failed > 0 ? "bad" : (HINDRANCES[held.reason] ?? "warn");
    return {tone, label: words(held.reason), detail: held.message};
  }
  if (sum(groups, (group) => group.running) === 0) return {tone: "busy", label: "Pending"};
  if (runsToCompletion(spec.type)) return {tone: "good", label: "Running"};
  if (status.stableVersion === status.version) return {tone: "warn", label: "Degraded"};
  return {tone: "busy", label: status.stableVersion ? "Updating" : "Starting"};
}

/** @param {Api.Allocation} allocation */
export function shouldRun({metadata, spec, status}) {
  return spec.desired === "Run" && !metadata.deletionTimestamp && ["Pending", "Running"].includes(status.phase);
}

/**
 * @param {Api.Allocation} allocation
 * @returns {Standing}
 */
export function ofAllocation(allocation) {
  const {phase, message: detail, healthy, succeeded, checks} = allocation.status;
  if (phase === "Failed" || phase === "Lost") return {tone: "bad", label: phase, detail};
  if (phase === "Complete") return {tone: "idle", label: succeeded ? "Succeeded" : "Stopped"};
  if (!shouldRun(allocation)) return {tone: "idle", label: "Stopping"};
  if (phase === "Pending") return {tone: "busy", label: "Pending", detail};
  if (healthy || runsToCompletion(allocation.spec.jobType))
    return {tone: "good", label: healthy ? "Healthy" : "Running"};
  if (healthy === false || checks?.some((check) => !check.passing)) return {tone: "warn", label: "Unhealthy", detail};
  return {tone: "busy", label: "Running", detail};
}

/**
 * @param {string} [state]
 * @returns {Standing}
 */
export function ofTask(state = "Pending") {
  /** @type {Record<string, Tone>} */
  const tones = {Pending: "busy", Running: "good", Failed: "bad"};
  return {tone: tones[state] ?? "idle", label: state};
}

/**
 * @param {Api.Node} node
 * @returns {Standing}
 */
export function ofNode({spec, status}) {
  if (holds(status, "Drained")) return {tone: "idle", label: "Drained"};
  if (!holds(status, "Ready")) return {tone: "bad", label: "Not ready", detail: condition(status, "Ready")?.message};
  if (spec.drain) return {tone: "busy", label: "Draining"};
  const trouble = ["Exhausted", "Lagging", "DiskPressure", "Degraded"].find((type) => holds(status, type));
  if (trouble) return {tone: "warn", label: words(trouble), detail: condition(status, trouble)?.message};
  return spec.unschedulable ? {tone: "idle", label: "Cordoned"} : {tone: "good", label: "Ready"};
}

/** @param {Api.Deployment} rollout */
export function canariesOf({status}) {
  const groups = status.groups ?? [];
  return {healthy: sum(groups, (it) => it.healthyCanaries), desired: sum(groups, (it) => it.desiredCanaries)};
}

/** @param {Api.Deployment} rollout */
export function isSteerable({spec, status}) {
  const isOnlyLate = status.reason === "ProgressDeadline" && !status.rejected && !status.stable;
  return !spec.cancelled && (status.phase === "Running" || status.phase === "Paused" || isOnlyLate);
}

/** @param {Api.Deployment} rollout */
export function isTryingCanaries(rollout) {
  return !rollout.spec.promoted && !rollout.status.promoted && canariesOf(rollout).desired > 0;
}

/** @param {Api.Deployment} rollout */
export function isPromotable(rollout) {
  const {healthy, desired} = canariesOf(rollout);
  return isSteerable(rollout) && isTryingCanaries(rollout) && healthy >= desired;
}

/**
 * @param {Api.Deployment} rollout
 * @returns {Standing}
 */
export function ofRollout(rollout) {
  const {phase, message: detail} = rollout.status;
  if (phase === "Running" && isPromotable(rollout)) return {tone: "warn", label: "Awaiting promotion", detail};
  /** @type {Record<string, Tone>} */
  const tones = {Running: "busy", Paused: "warn", Successful: "good", Failed: "bad"};
  return {tone: tones[phase] ?? "idle", label: phase === "Running" ? "Rolling out" : phase, detail};
}
