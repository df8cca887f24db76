// A job's versions, and going back to one by the rules of `drover rollout undo`.

import {ApiError, call, get, pathOf, pathTo} from "../core/api.js";
import {queryString} from "../core/route.js";
import {changes, replacing} from "./changes.js";
import {isPerNode, JOB_LABEL} from "./standing.js";

/** @typedef {Api.JobVersion & {rollout?: Api.Deployment}} Version */

/** The job's status changes all through a rollout, and each change fails a compare-and-swap. */
const ATTEMPTS = 20;

/**
 * From new to old.
 * @param {Api.Job} job
 * @param {AbortSignal} [signal]
 * @returns {Promise<Version[]>}
 */
export async function versionsOf({metadata}, signal) {
  /** @type {(plural: string) => Promise<any[]>} */
  const owned = async (plural) => {
    const query = queryString({labelSelector: `${JOB_LABEL}=${metadata.name}`});
    /** @type {Api.List<Api.Resource>} */
    const {items} = await get(pathOf(plural, metadata.namespace) + query, signal);
    return items.filter((item) => item.metadata.ownerReferences?.some((owner) => owner.uid === metadata.uid));
  };
  const [versions, rollouts] = await Promise.all([owned("jobversions"), owned("deployments")]);
  return versions
    .map((version) => ({...version, rollout: rollouts.find((it) => it.spec.version === version.spec.version)}))
    .sort((a, b) => b.spec.version - a.spec.version);
}

/** @param {Version} version */
export function isStable({rollout}) {
  const status = rollout?.status;
  return Boolean(status?.stable || (status?.phase === "Successful" && status.groups?.some((it) => it.healthy > 0)));
}

/**
 * Whether two specs differ in more than what scaling and stopping change.
 * @param {Api.JobSpec} a
 * @param {Api.JobSpec} b
 */
export function differ(a, b) {
  /** @param {Api.JobSpec} spec */
  const versioned = (spec) => ({...spec, stop: false, groups: spec.groups.map((it) => ({...it, count: undefined}))});
  return changes(versioned(a), versioned(b), "").length > 0;
}

/**
 * The last good version of another release. Where there is none, a restart that has not succeeded is taken back. Where
 * no version has been good, any counts.
 * @param {Api.Job} job
 * @param {Version[]} versions
 */
export function fallbackOf({spec, status}, versions) {
  const earlier = versions.filter((version) => version.spec.version < status.version);
  const good = earlier.filter(isStable);
  /** @param {Version} version */
  const isOtherRelease = (version) => differ({...version.spec.job, restartedAt: spec.restartedAt}, spec);
  const isProven = versions.some((version) => version.spec.version === status.version && isStable(version));
  const beforeRestart = good.slice(0, 1).find((last) => !isProven && differ(last.spec.job, spec));
  return (good.length > 0 ? good : earlier).find(isOtherRelease) ?? beforeRestart;
}

/**
 * A count that a later version brought goes back too, and any other stays. A group that comes back gets the one that it
 * had.
 * @param {Api.Job} job
 * @param {Version} version
 */
function revertedSpec({spec: present, status}, {spec: {job: earlier, version}, rollout}) {
  /** @param {Api.Group} group */
  const counted = (group) => {
    const count = present.groups.find((it) => it.name === group.name)?.count;
    const rescale = status.groups?.find((it) => it.name === group.name && it.desired === count)?.rescale;
    const own = rescale && rescale.version > version ? rescale.from : count;
    return {...group, count: own ?? rollout?.status.groups?.find((it) => it.name === group.name)?.desired};
  };
  const groups = isPerNode(present.type) ? earlier.groups : earlier.groups.map(counted);
  // Omitted, it would stay as it is.
  const restartedAt = earlier.restartedAt ?? (present.restartedAt && "1970-01-01T00:00:00Z");
  return {...earlier, stop: present.stop, groups, restartedAt};
}

/**
 * @param {Api.Job} job As the user saw it.
 * @param {Version} version
 */
export async function revert(job, version) {
  const why = `an operator has taken it from version ${job.status.version} back to version ${version.spec.version}`;
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    /** @type {Api.Job} */
    const latest = await get(pathTo("jobs", job));
    const {metadata, spec} = latest;
    if (differ(spec, job.spec)) break;
    try {
      return await call("PATCH", pathTo("jobs", job), {
        metadata: {resourceVersion: metadata.resourceVersion, annotations: {"drover.dev/reverted": why}},
        spec: replacing(spec, revertedSpec(latest, version)),
      });
    } catch (error) {
      if (ApiError.of(error).code !== 409) throw error;
    }
  }
  throw new ApiError(409, "the job was changed meanwhile, and is left as it is");
}
