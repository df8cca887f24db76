//! What a task asks of its node, and the cores and devices that it is granted.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{Cpu, Driver, FieldPath, Group, IndexSet, Memory, Problem, Task, TaskEvent, names};

/// The least that the kernel and Docker take.
const LEAST_CPU: Cpu = Cpu(10);
const LEAST_MEMORY: Memory = Memory(6 << 20);
/// What QEMU needs besides its guest's memory.
const EMULATOR_MEMORY: Memory = Memory(192 << 20);

/// Amounts, which add up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub cpu: Cpu,
    pub memory: Memory,
}

impl Default for Resources {
    fn default() -> Self {
        Self { cpu: Cpu(100), memory: Memory(128 << 20) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TaskResources {
    /// Cores (`2`, `0.5`) or thousandths of one (`250m`).
    pub cpu: Cpu,
    /// An amount with its unit, such as `128Mi` or `2Gi`. For `qemu` it is the guest's, and 192Mi more are reserved.
    pub memory: Memory,
    /// A higher limit than `memory`, which stays what is reserved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_max: Option<Memory>,
    /// In place of `cpu`: whole cores that it has to itself, within one NUMA node where they fit.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(max = 4096))]
    pub cores: u32,
    /// Devices that it has to itself, of those that agents declare with `--device`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub devices: Vec<DeviceRequest>,
}

impl Default for TaskResources {
    fn default() -> Self {
        let Resources { cpu, memory } = Resources::default();
        Self { cpu, memory, memory_max: None, cores: 0, devices: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct DeviceRequest {
    /// `TYPE`, `VENDOR/TYPE` or `VENDOR/TYPE/MODEL`, such as `gpu` or `nvidia/gpu`.
    pub name: String,
    /// How many. Default 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1000))]
    pub count: Option<u32>,
}

/// What one task of an allocation has to itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Grant {
    /// The ids of its CPUs.
    #[serde(skip_serializing_if = "IndexSet::is_empty")]
    pub cores: IndexSet,
    /// The paths by which its node knows its devices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
}

/// By the name of the task.
pub type Grants = BTreeMap<String, Grant>;

impl DeviceRequest {
    pub fn count(&self) -> u32 {
        self.count.unwrap_or(1)
    }

    /// Whether it asks for a device that an agent has declared under this name.
    pub fn is_met_by(&self, declared: &str) -> bool {
        let declared = declared.to_lowercase();
        match self.name.to_lowercase() {
            kind if !kind.contains('/') => declared.split('/').nth(1).unwrap_or(&declared) == kind,
            name => declared.strip_prefix(&name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
        }
    }
}

pub fn device_name(name: &str) -> Result<(), String> {
    let is_valid = name.split('/').count() <= 3 && name.split('/').all(|part| names::file_name(part).is_ok());
    if is_valid { Ok(()) } else { Err(format!("{name:?} is not TYPE, VENDOR/TYPE or VENDOR/TYPE/MODEL")) }
}

impl Task {
    pub fn reserved(&self) -> Resources {
        let TaskResources { cpu, memory, cores, .. } = self.resources;
        let overhead = if self.driver == Driver::Qemu { EMULATOR_MEMORY.0 } else { 0 };
        Resources {
            cpu: if cores > 0 { Cpu(u64::from(cores) * 1000) } else { cpu },
            memory: Memory(memory.0 + overhead),
        }
    }

    pub fn memory_limit(&self) -> Memory {
        let beyond = self.resources.memory_max.map_or(0, |most| most.0.saturating_sub(self.resources.memory.0));
        Memory(self.reserved().memory.0 + beyond)
    }

    /// `None` if it may use whatever CPU is idle. Cores of its own are limit enough.
    pub fn cpu_limit(&self) -> Option<Cpu> {
        (self.config.cpu_hard_limit.unwrap_or(false) && self.resources.cores == 0).then_some(self.resources.cpu)
    }

    /// Before level 4 such a task had a limit, and one that is too small.
    pub(super) fn has_tiny_default_share(&self) -> bool {
        self.driver != Driver::RawExec && self.config.cpu_hard_limit.is_none() && self.resources.cpu < LEAST_CPU
    }

    pub fn needs_grant(&self) -> bool {
        self.resources.cores > 0 || !self.resources.devices.is_empty()
    }

    pub(super) fn check_resources(&self, path: &FieldPath, problems: &mut Vec<Problem>) {
        let TaskResources { cpu, memory, memory_max, cores, devices } = &self.resources;
        let mut refuse = |broken: bool, field: &str, cause: &str| {
            problems.extend(broken.then(|| path.field(field).problem(cause)));
        };
        let is_limited = self.driver != Driver::RawExec;
        refuse(
            is_limited && self.cpu_limit().is_some() && *cpu < LEAST_CPU,
            "cpu",
            &format!("as a limit it must be at least {LEAST_CPU}"),
        );
        refuse(
            is_limited && *memory < LEAST_MEMORY,
            "memory",
            &format!("as a limit it must be at least {LEAST_MEMORY}"),
        );
        refuse(*cores > 0 && *cpu != Resources::default().cpu, "cpu", "give cpu or cores, and not both");
        refuse(!is_limited && memory_max.is_some(), "memoryMax", "raw_exec has no limits");
        refuse(memory_max.is_some_and(|most| most < *memory), "memoryMax", "must be at least memory");
        for (index, device) in devices.iter().enumerate() {
            let at = path.field("devices").item(index).field("name");
            problems.extend(device_name(&device.name).err().map(|cause| at.problem(cause)));
        }
    }
}

/// The kinds of the events by which a driver tells what a run gets, or does not get.
impl TaskEvent {
    /// Something that the task asks for is not enforced, or does not work on its node.
    pub const DRIVER_WARNING: &str = "DriverWarning";
    /// The task runs the image that its node had.
    pub const PULL_FAILED: &str = "PullFailed";
    pub const THROTTLED: &str = "Throttled";
    pub const UNTHROTTLED: &str = "Unthrottled";

    /// Those of a task's events that are about its latest run, the newest first.
    pub fn of_latest_run(events: &[Self]) -> impl Iterator<Item = &Self> {
        events.iter().rev().take_while(|event| event.kind != "Restarting")
    }

    /// The event with which a CPU limit began to hold the latest run back, if it still does.
    pub fn throttling(events: &[Self]) -> Option<&Self> {
        let last = Self::of_latest_run(events).find(|it| [Self::THROTTLED, Self::UNTHROTTLED].contains(&&*it.kind));
        last.filter(|event| event.kind == Self::THROTTLED)
    }
}

impl Group {
    /// One of its tasks, with the default that depends on the job: a container of a Nomad job has a CPU limit unless it
    /// says otherwise. That is how `cpu_hard_limit = true` is stored, and every other container of such a file says false.
    pub fn task_as_run(&self, task: &Task) -> Task {
        let mut task = task.clone();
        if self.is_like_nomad() && task.driver == Driver::Docker {
            task.config.cpu_hard_limit.get_or_insert(true);
        }
        task
    }

    /// What one allocation reserves.
    pub fn resources(&self) -> Resources {
        let tasks = || self.tasks.iter().map(Task::reserved);
        Resources {
            cpu: Cpu(tasks().map(|task| task.cpu.0).sum()),
            memory: Memory(tasks().map(|task| task.memory.0).sum()),
        }
    }
}
