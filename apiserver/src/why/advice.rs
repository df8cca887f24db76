//! What to do about each cause.

use super::command;

pub(super) const NOTHING: &str = "Nothing: it goes on by itself.";

/// By the words in which the controllers name what rules a node out.
const FOR_NODES: [(&str, &str); 20] = [
    ("cpu", "Lower resources.cpu, stop other work, or add a node. To see what is reserved: drover top nodes"),
    ("memory", "Lower resources.memory, stop other work, or add a node. To see what is reserved: drover top nodes"),
    ("the constraint", "Mend the constraint, or label a node: drover node label NODE KEY=VALUE"),
    ("the driver", "Name the driver in an agent's --drivers. To see why it does not work: drover why node/NODE"),
    ("the node pool", "Set spec.nodePool, or start an agent with that --node-pool."),
    (
        "the network",
        "Install the CNI plugins and that network on a node. To see what it lacks: drover describe node NODE",
    ),
    ("cores", "Lower resources.cores, stop other work, or add a node. An agent with --cpu offers only its --cores."),
    ("the device", "Stop the work that holds it, or start an agent that declares one with --device."),
    ("the host network", "Start an agent with that --host-network."),
    ("port ", "A static port fits once on a node. Use a dynamic one, lower the count, or add a node."),
    ("distinctHosts", "Lower the count, or add a node."),
    ("distinctProperties", "Lower the count, or add a node with another value of that label."),
    ("a cordon", "Open a node again: drover node uncordon NODE"),
    ("a drain", "Open a node again: drover node uncordon NODE"),
    ("not being ready", "See what is wrong with those nodes: drover why node/NODE"),
    ("a nearly full disk", "Free some disk on those nodes."),
    ("exhausted resources", "See what those nodes have run out of: drover why node/NODE"),
    ("a lagging agent", "See what those agents are waiting for: drover debug NODE"),
    ("an agent of too old", "Upgrade the agents."),
    ("a lack of free ports", "Add a node."),
];

pub(super) fn for_placement<'a>(causes: impl Iterator<Item = &'a String> + Clone) -> Vec<String> {
    let fitting = FOR_NODES.iter().filter(|(start, _)| causes.clone().any(|cause| cause.starts_with(start)));
    let mut advice: Vec<String> = fitting.map(|(_, advice)| (*advice).into()).collect();
    advice.dedup();
    advice.extend(causes.count().eq(&0).then(|| "Start an agent: drover agent --help".into()));
    advice
}

pub(super) fn for_volume(namespace: &str, missing: Option<&String>, existing: Option<&String>) -> String {
    match (missing, existing) {
        (Some(name), _) => format!("Create the Volume {name}."),
        (None, Some(name)) => {
            format!("See where it is and who has it: {}", command(namespace, format!("describe volume {name}")))
        }
        (None, None) => "Let the group run on a node that declares the volume, with the access that it offers.".into(),
    }
}

pub(super) fn for_group(reason: &str, namespace: &str, job: &str) -> Option<String> {
    let run = |words: String| command(namespace, words);
    Some(match reason {
        "QuotaExceeded" => format!("Stop other work of the namespace, or raise its quota: {}", run("get quota".into())),
        "NoRoomToReplace" => {
            "Make room for one more allocation, or let update.maxParallel stop an old one first.".into()
        }
        "Parallelism" => "Nothing, or raise the group's parallelism.".into(),
        "DependencyCycle" => "Take one of those jobs out of another's after.".into(),
        "WriteRefused" => "Mend what the server refuses, and apply the job again.".into(),
        "Failed" => format!("Then apply the job, or to try it again as it is: {}", run(format!("restart {job}"))),
        "Preempting" | "Outranked" | "AwaitingAgents" | "Stopping" | "Reconnecting" => NOTHING.into(),
        _ => return None,
    })
}

pub(super) fn for_allocation(reason: &str, namespace: &str, allocation: &str, node: &str) -> Vec<String> {
    let logs = format!("Read all of its output: {}", command(namespace, format!("logs alloc/{allocation}")));
    let debug = format!("See what the agent is waiting for: drover debug {node}");
    let said = |text: &str| text.to_owned();
    match reason {
        "Crashing" | "TaskFailed" => vec![said("Mend what makes the task end, and apply the job."), logs],
        "OutOfMemory" => vec![said("Raise the task's resources.memory.")],
        "TimedOut" => vec![said("Raise the task's timeout, or find what keeps it."), logs],
        "StartFailed" => vec![said("Mend the task's config, or install what it names on the node.")],
        "CheckFailing" | "Unhealthy" => vec![said("Mend the task, or the check's port, path and timeout."), logs],
        "MissingKey" => vec![said(
            "Create that Secret or ConfigMap with the key, in the job's namespace. The task then starts by itself.",
        )],
        "Undelivered" => vec![said("Put back the key or the value that its templates and variables read.")],
        "TemplateFailed" => vec![said("Mend the template, or the value that it reads.")],
        "Downloading" | "ArtifactFailed" => {
            vec![said("Check the artifact's URL and checksum, and that the node can reach it.")]
        }
        "PullingImage" => {
            vec![said("Check the image's name and credentials, and that the node can reach its registry.")]
        }
        "Networking" => vec![format!("See that Docker and the CNI plugins answer on {node}."), debug],
        "WaitingForDocker" => vec![format!("Start Docker on {node}.")],
        "AwaitingVolume" | "MountingVolume" | "VolumeReleased" => {
            vec![format!("See what keeps the volume: {}", command(namespace, "describe volumes"))]
        }
        "AwaitingToken" => vec![said("Create the ServiceAccount that the task's identity names.")],
        "RestartLoop" => vec![
            said(
                "Find what keeps changing its templates or failing its check. A template can take changeMode: signal.",
            ),
            logs,
        ],
        "NodeExhausted" => vec![format!("It costs no attempt. See what the node lacks: drover why node/{node}")],
        "Prestart" => vec![said("See why the prestart task does not finish."), logs],
        "Preempted" => vec![said("Add a node, or raise this job's priority.")],
        "PortInUse" => vec![format!("End the program that has the port on {node}, or use a dynamic port.")],
        "StartDeadline" => vec![said("Mend the step that it names, or raise the group's startDeadline."), debug],
        "OutcomeUnknown" => vec![said("See by its effects whether the work was done."), logs],
        "Starting" | "Isolating" | "Stopping" | "Outdated" | "NotYetHealthy" => {
            vec![said(NOTHING)]
        }
        _ => vec![debug],
    }
}
