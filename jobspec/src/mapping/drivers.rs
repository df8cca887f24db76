//! The `config` of each driver but Docker's.

use drover_schemas::{Driver, nearest};

use super::fields::Fields;
use super::network::Network;
use crate::draft::{At, Draft, Unless};
use crate::language::quoted;

/// `None` for one that Drover lacks.
pub fn named(name: &At<String>, fields: &Fields) -> Option<Driver> {
    let driver = Driver::named(&name.value);
    if let Some(near) = nearest(name.value.trim_matches(['$', '{', '}']), Driver::ALL.map(Driver::name))
        .filter(|_| driver.is_none() && name.value != "exec2")
    {
        fields.log.refuse(
            &name.place,
            format!("there is no driver {}; did you mean {near:?}, in quotes?", quoted(&name.value)),
        );
        return None;
    }
    let alternative = match &*name.value {
        _ if driver.is_some() => return driver,
        "podman" | "containerd-driver" | "rkt" | "singularity" | "lxc" | "nspawn" => "run the image with docker",
        "exec2" | "pledge" | "systemd" => "use exec",
        "nomad-driver-virt" | "virt" | "firecracker-task-driver" => "use qemu",
        _ => "use raw_exec, exec, docker, java or qemu",
    };
    fields.log.refuse(
        &name.place,
        format!("Drover has no third-party drivers, such as {}; {alternative}", quoted(&name.value)),
    );
    None
}

pub fn raw_exec(fields: &mut Fields) -> Draft {
    fields.refuse(&["cgroup_v1_override", "cgroup_v2_override"], "give the agent a --cgroup-parent");
    fields.ignore(&["oom_score_adj"], "a process has 0");
    fields.ignore(&["denied_envvars"], "a task gets next to nothing of its agent's environment");
    program(fields)
}

fn program(fields: &mut Fields) -> Draft {
    Draft::new(&fields.place)
        .and("command", fields.text("command"))
        .and("args", fields.list("args"))
        .and("workDir", fields.text("work_dir"))
}

fn check_isolation(fields: &mut Fields) {
    for name in ["pid_mode", "ipc_mode"] {
        if let Some(mode) = fields.choice(name, &["private", "host"]).unless("private") {
            fields.log.refuse(
                &mode.place,
                format!("{name} host is not supported: this driver always isolates; use raw_exec"),
            );
        }
    }
    fields.refuse(
        &["cap_add"],
        "this driver grants no capabilities; use docker or raw_exec, or for a low port a bridge network",
    );
    // It has none to begin with.
    fields.list("cap_drop");
}

pub fn exec(fields: &mut Fields) -> Draft {
    check_isolation(fields);
    program(fields)
}

pub fn java(fields: &mut Fields) -> Draft {
    check_isolation(fields);
    Draft::new(&fields.place)
        .and("jarPath", fields.text("jar_path"))
        .and("class", fields.text("class"))
        .and("classPath", fields.text("class_path"))
        .and("jvmOptions", fields.list("jvm_options"))
        .and("args", fields.list("args"))
        .and("workDir", fields.text("work_dir"))
}

pub fn qemu(fields: &mut Fields, task: &str, network: &mut Network) -> Draft {
    fields.refuse(&["guest_agent"], "add the agent's socket with -chardev and -device in args");
    let ports = network.map_into(task, Vec::new(), fields.table("port_map"), &fields.log);
    let emulator = fields.text("emulator").map(|it| it.map(|it| it.trim_start_matches("qemu-system-").to_owned()));
    Draft::new(&fields.place)
        .and("imagePath", fields.text("image_path"))
        .and("driveInterface", fields.text("drive_interface").unless("ide"))
        .and("emulator", emulator.unless("x86_64"))
        .and("machineType", fields.text("machine_type").unless("pc"))
        .and("accelerator", fields.text("accelerator").unless("tcg"))
        .and("gracefulShutdown", fields.switch("graceful_shutdown"))
        .and("ports", ports)
        .and("args", fields.list("args"))
}
