/** The parts of the API's objects that the UI reads. The crate `schemas` defines them. */
declare namespace Api {
  interface Metadata {
    name: string;
    namespace?: string;
    uid: string;
    resourceVersion: string;
    creationTimestamp: string;
    deletionTimestamp?: string;
    labels?: Record<string, string>;
    annotations?: Record<string, string>;
    ownerReferences?: {uid: string}[];
  }
  interface Resource {
    metadata: Metadata;
  }
  interface List<T> {
    items: T[];
    metadata: {resourceVersion: string; continue?: string; remainingItemCount?: number};
  }
  interface WatchEvent<T> {
    type: "ADDED" | "MODIFIED" | "DELETED" | "BOOKMARK" | "ERROR";
    object: T;
  }
  interface Condition {
    type: string;
    status: "True" | "False";
    reason?: string;
    message?: string;
    lastTransitionTime: string;
  }
  interface Amounts {
    cpu: string;
    memory: string;
  }

  interface Task {
    name: string;
    driver: string;
    resources: Amounts & {cores?: number};
    lifecycle?: {hook: string};
  }
  interface Group {
    name: string;
    count?: number;
    tasks: Task[];
  }
  interface JobSpec {
    type: "service" | "batch" | "system" | "sysbatch";
    stop: boolean;
    restartedAt?: string;
    periodic?: object;
    parameterized?: object;
    groups: Group[];
  }
  interface GroupStatus {
    name: string;
    desired: number;
    running: number;
    healthy: number;
    complete: number;
    failed: number;
    unplaced: number;
    rescale?: {version: number; from: number};
    reason?: string;
    message?: string;
  }
  interface Job extends Resource {
    spec: JobSpec;
    status: {
      phase: string;
      version: number;
      stableVersion?: number;
      schedule?: {next?: string};
      conditions?: Condition[];
      groups?: GroupStatus[];
    };
  }
  interface JobVersion extends Resource {
    spec: {version: number; job: JobSpec};
  }

  interface GroupProgress {
    name: string;
    desired: number;
    placed: number;
    healthy: number;
    unhealthy: number;
    desiredCanaries?: number;
    healthyCanaries?: number;
    progressDeadline?: string;
  }
  interface Deployment extends Resource {
    spec: {version: number; paused?: boolean; promoted?: boolean; cancelled?: boolean};
    status: {
      phase: string;
      promoted?: boolean;
      stable?: boolean;
      rejected?: boolean;
      reason?: string;
      message?: string;
      groups?: GroupProgress[];
    };
  }

  interface TaskStatus {
    name: string;
    state: string;
    restarts: number;
    exitCode?: number;
    events?: {time: string; type: string; message: string}[];
    lastOutput?: string;
  }
  interface Allocation extends Resource {
    spec: {
      nodeName: string;
      index: number;
      desired: "Run" | "Stop";
      canary?: boolean;
      restartRequests?: number;
      jobType: JobSpec["type"];
      jobVersion: number;
      ports?: Record<string, number>;
      group: Group;
    };
    status: {
      phase: string;
      reason?: string;
      message?: string;
      acknowledged?: boolean;
      healthy?: boolean;
      succeeded?: boolean;
      checks?: {name: string; passing: boolean; since: string; message?: string}[];
      tasks?: TaskStatus[];
    };
  }

  interface Node extends Resource {
    spec: {unschedulable?: boolean; drain?: {deadline?: string; startedAt?: string}};
    status: {
      capacity: Amounts;
      drivers?: Record<string, {healthy: boolean; message?: string}>;
      conditions?: Condition[];
      host: {addresses?: string[]};
      agentVersion?: string;
    };
  }
  interface Share {
    allocations: number;
    millicores: number;
    bytes: number;
  }
  interface Reservation extends Share {
    jobs: Record<string, Share>;
  }

  interface Event extends Resource {
    type?: string;
    reason?: string;
    message?: string;
    count?: number;
    lastTimestamp?: string;
  }

  interface Finding {
    reason: string;
    chain: {about: string; text: string}[];
    ruledOut?: Record<string, number>;
    output?: {allocation: string; task: string; lines: string};
    advice: string[];
  }
  interface Diagnosis {
    summary: string;
    verdict: "Well" | "Waiting" | "Troubled";
    findings: Finding[];
  }

  interface FieldChange {
    path: string;
    before: unknown;
    after: unknown;
  }
  interface ObjectChange {
    kind: string;
    namespace: string;
    name: string;
    action: "Create" | "Update" | "Unchanged";
    fields: FieldChange[];
    request?: {method: string; path: string; body: unknown};
  }
  interface GroupChange {
    name: string;
    create: number;
    replace: number;
    inPlace: number;
    stop: number;
    unchanged: number;
    unplaced: number;
    canaries: number;
    nodes: Record<string, number>;
    reason: string;
    message: string;
    nearestMiss: string;
  }
  interface JobChange {
    namespace: string;
    name: string;
    version: number;
    groups: GroupChange[];
  }
  interface Forecast {
    objects: ObjectChange[];
    jobs: JobChange[];
    restarts?: {
      namespace: string;
      job: string;
      group: string;
      allocations: number;
      unsupplied: number;
      sources: string[];
    }[];
    problems?: {line: number; field: string; message: string}[];
    isPartial?: boolean;
  }
}
