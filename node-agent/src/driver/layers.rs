//! The drivers `java` and `qemu`: each only says what `exec` is to run.

use std::net::IpAddr;

use drover_schemas::{Driver, Task, TaskConfig, Text};

use super::RunSpec;

pub(super) const KVM: &str = "/dev/kvm";
/// What QEMU's monitor takes for a press of the power button.
pub(super) const POWER_BUTTON: &str = "system_powerdown\n";

/// The program that a node must have. Of QEMU's, only the usual one is looked for.
fn program(driver: Driver, config: &TaskConfig) -> String {
    match driver {
        Driver::Java => "java".into(),
        Driver::Qemu => format!("qemu-system-{}", config.emulator.as_deref().unwrap_or("x86_64")),
        _ => config.command.clone().unwrap_or_default().0,
    }
}

pub(super) fn command_line(RunSpec { task, port_map, network, .. }: &RunSpec) -> (String, Vec<String>) {
    let leading = match task.driver {
        Driver::Java => java(task),
        Driver::Qemu => qemu(task, port_map, network.is_some()),
        _ => Vec::new(),
    };
    (program(task.driver, &task.config), leading.into_iter().chain(words(&task.config.args)).collect())
}

fn words(texts: &[Text]) -> impl Iterator<Item = String> + '_ {
    texts.iter().map(|text| text.0.clone())
}

fn java(task: &Task) -> Vec<String> {
    let TaskConfig { jvm_options, class_path, jar_path, class, .. } = &task.config;
    // It cannot see its cgroup, and would size its heap by the whole node.
    let mut args = vec![format!("-XX:MaxRAM={}", task.memory_limit().0)];
    args.extend(words(jvm_options));
    for (flag, value) in [("-cp", class_path), ("-jar", jar_path)] {
        args.extend(value.iter().flat_map(|value| [flag.into(), value.0.clone()]));
    }
    args.extend(words(class.as_slice()));
    args
}

fn qemu(task: &Task, ports: &[(Option<IpAddr>, u16, u16)], is_in_network: bool) -> Vec<String> {
    let config = &task.config;
    let or = |given: &Option<String>, usual: &str| given.clone().unwrap_or_else(|| usual.into());
    // In an option's value, a comma is written twice.
    let image = config.image_path.as_deref().unwrap_or_default().replace(',', ",,");
    // Left alone, the cache of translated code grows to a gibibyte.
    let accelerator = or(&config.accelerator, "tcg").replace("tcg", "tcg,tb-size=64");
    let mut options = vec![
        ("-name", task.name.clone()),
        ("-machine", format!("type={},graphics=off", or(&config.machine_type, "pc"))),
        ("-accel", accelerator),
        ("-m", format!("{}M", task.resources.memory.0 >> 20)),
        ("-drive", format!("file={image},if={},id=image0", or(&config.drive_interface, "ide"))),
        ("-display", "none".into()),
    ];
    let has = |flag: &str| config.args.iter().any(|arg| **arg == *flag);
    options.extend((!has("-serial")).then(|| ("-serial", "file:/dev/stdout".into())));
    options.extend((config.accelerator.as_deref() == Some("kvm") && !has("-cpu")).then(|| ("-cpu", "host".into())));
    options.extend((task.resources.cores > 0 && !has("-smp")).then(|| ("-smp", task.resources.cores.to_string())));
    if config.graceful_shutdown {
        options.extend([("-chardev", "socket,id=drover,fd=0".into()), ("-mon", "chardev=drover".into())]);
    }
    let forward = |(address, outside, inside): &(Option<IpAddr>, u16, u16)| {
        // The group's network has mapped it already.
        let (address, outside) = if is_in_network { (None, inside) } else { (*address, outside) };
        let address = address.map(|it| it.to_string()).unwrap_or_default();
        ["tcp", "udp"].map(|protocol| format!(",hostfwd={protocol}:{address}:{outside}-:{inside}"))
    };
    if !ports.is_empty() {
        options.push(("-netdev", format!("user,id=user.0{}", String::from_iter(ports.iter().flat_map(forward)))));
        options.push(("-device", "virtio-net,netdev=user.0".into()));
    }
    options.into_iter().flat_map(|(flag, value)| [flag.into(), value]).collect()
}

/// Whether the node has what the driver needs besides `exec`.
pub(crate) async fn probe(driver: Driver) -> Result<(), String> {
    let name = program(driver, &TaskConfig::default());
    let missing = format!("{name} is not installed in /usr/local/bin or /usr/bin");
    crate::fingerprint::probe(move || crate::environment::find_program(&name).map(drop).ok_or(missing)).await
}
