//! The `config` of the driver `docker`.

use drover_schemas::{Duration, Memory};

use super::fields::Fields;
use super::names::Statics;
use super::network::Network;
use crate::draft::{At, Draft, Unless};

/// Those that mean the same under Drover's name.
const TEXTS: [(&str, &str); 11] = [
    ("work_dir", "workDir"),
    ("load", "load"),
    ("ipv4_address", "ipv4Address"),
    ("ipv6_address", "ipv6Address"),
    ("mac_address", "macAddress"),
    ("pid_mode", "pidMode"),
    ("ipc_mode", "ipcMode"),
    ("uts_mode", "utsMode"),
    ("userns_mode", "usernsMode"),
    ("cgroupns", "cgroupns"),
    ("runtime", "runtime"),
];
const LISTS: [(&str, &str); 6] = [
    ("extra_hosts", "extraHosts"),
    ("network_aliases", "networkAliases"),
    ("cap_add", "capAdd"),
    ("cap_drop", "capDrop"),
    ("security_opt", "securityOpt"),
    ("group_add", "groupAdd"),
];
const SWITCHES: [(&str, &str); 6] = [
    ("force_pull", "forcePull"),
    ("privileged", "privileged"),
    ("readonly_rootfs", "readonlyRootfs"),
    ("init", "init"),
    ("interactive", "interactive"),
    ("tty", "tty"),
];

pub struct Container {
    pub config: Draft,
    pub has_cpu_limit: bool,
    pub memory_limit: Option<At<i64>>,
    pub pull_within: Option<Duration>,
}

pub fn container(fields: &mut Fields, task: &str, network: &mut Network, statics: &Statics) -> Container {
    fields.ignore(&["advertise_ipv6_address"], "a service is listed by its node's address");
    fields.ignore(&["auth_soft_fail", "ssl"], "only auth in this block is used");
    fields.ignore(&["healthchecks"], "Drover pays no heed to an image's own health check");
    fields.ignore(&["cpu_cfs_period", "container_exists_attempts"], "Drover chooses it itself");
    fields.refuse(&["cpuset_cpus"], "reserve cores in resources");
    fields.refuse(&["storage_opt", "isolation"], "set it for the whole of Docker");
    let image = fields
        .text("image")
        .map(|it| it.map(|it| it.trim_start_matches("https://").trim_start_matches("http://").to_owned()));
    let mut config = Draft::new(&fields.place).and("image", image).and("auth", auth(fields));
    config.set("entrypoint", fields.list("entrypoint"));
    config.set("command", fields.text("command"));
    config.set("args", fields.list("args"));
    connect(fields, task, network, &mut config);
    let (volumes, mounts) = storage(fields, statics);
    config.set("volumes", volumes);
    config.set("mounts", mounts);
    config.set("devices", Vec::from_iter(fields.blocks("devices").into_iter().map(device)));
    TEXTS.into_iter().for_each(|(theirs, ours)| config.set(ours, fields.text(theirs)));
    LISTS.into_iter().for_each(|(theirs, ours)| config.set(ours, fields.list(theirs)));
    SWITCHES.into_iter().for_each(|(theirs, ours)| config.set(ours, fields.switch(theirs)));
    ["labels", "ulimit", "sysctl"].into_iter().for_each(|name| config.set(name, fields.table(name)));
    config.set("shmSize", bytes(fields, "shm_size"));
    config.set("pidsLimit", fields.amount("pids_limit").unless(0).unless(4096));
    config.set("oomScoreAdj", fields.amount("oom_score_adj").unless(0));
    if let Some(mut logging) = fields.block("logging") {
        let kind = logging.text("type").or(logging.text("driver")).or_default_to("json-file".into(), &logging.place);
        config.set("logging", Draft::new(&logging.place).and("type", kind).and("config", logging.table("config")));
    }
    Container {
        config,
        has_cpu_limit: fields.switch("cpu_hard_limit").is_some(),
        memory_limit: fields.amount("memory_hard_limit").unless(0),
        pull_within: fields.duration("image_pull_timeout").map(|it| it.value),
    }
}

fn bytes(fields: &mut Fields, name: &'static str) -> Option<At<Memory>> {
    fields.number(name).filter(|it| it.value > 0).map(|it| it.map(|it| Memory(it.unsigned_abs())))
}

fn auth(config: &mut Fields) -> Option<Draft> {
    let mut fields = config.block("auth")?;
    fields.ignore(&["email", "server_address"], "the credentials go to the image's registry");
    Some(Draft::new(&fields.place).and("username", fields.text("username")).and("password", fields.text("password")))
}

fn connect(fields: &mut Fields, task: &str, network: &mut Network, config: &mut Draft) {
    let (mode, hostname) = (fields.text("network_mode"), fields.text("hostname"));
    let listed = fields.list("ports").or_default_to(Vec::new(), &fields.place);
    let (labels, port_map) = ([listed.value.clone(), network.labels_of(task)].concat(), fields.table("port_map"));
    let is_shared = network.mode.is_some();
    // On the host's network and in the group's, the container publishes nothing itself.
    if mode.as_ref().is_none_or(|mode| mode.value != "host") {
        let ports = network.map_into(task, labels, port_map, &fields.log);
        config.set("ports", (!is_shared).then(|| listed.with(ports)));
    }
    match mode {
        Some(mode) if is_shared => {
            let message = "a task cannot leave the network that its group shares; leave network_mode out, or give it a group of its own";
            fields.log.refuse(&mode.place, message);
        }
        mode => config.set("networkMode", mode.unless("bridge").unless("default")),
    }
    match hostname {
        Some(name) if is_shared => match &network.hostname {
            None => network.hostname = Some(name),
            Some(_) => fields.log.warn(&name.place, "hostname has no effect: the tasks of a network share one"),
        },
        name => config.set("hostname", name),
    }
    let dns = &network.dns;
    for (theirs, ours, of_group) in [
        ("dns_servers", "dnsServers", &dns.servers),
        ("dns_search_domains", "dnsSearchDomains", &dns.searches),
        ("dns_options", "dnsOptions", &dns.options),
    ] {
        config.set(ours, fields.list(theirs).or(of_group.clone().filter(|_| !is_shared)));
    }
}

/// A closing slash would make it a path of the host.
fn source(path: &str, statics: &Statics) -> String {
    if path.starts_with(['/', '$']) { statics.fill(path) } else { statics.path(path, false) }
}

fn storage(fields: &mut Fields, statics: &Statics) -> (Option<At<Vec<String>>>, Vec<Draft>) {
    let (plugin, mut mounts) = (fields.text("volume_driver"), Vec::new());
    let volumes = fields.list("volumes").map(|volumes| {
        let convert = |text: &String| {
            let mut parts = text.splitn(3, ':');
            let (Some(from), Some(to)) = (parts.next(), parts.next()) else { return Some(text.clone()) };
            let (labels, options): (Vec<&str>, Vec<&str>) =
                parts.flat_map(|it| it.split(',')).partition(|it| ["z", "Z"].contains(it));
            if !labels.is_empty() {
                fields.log.warn(
                    &volumes.place,
                    "the options z and Z have no effect: Drover does not label files for SELinux",
                );
            }
            if let Some(plugin) = plugin.clone().filter(|_| !from.starts_with(['/', '.'])) {
                let mount = Draft::new(&volumes.place).and("type", "volume").and("source", from).and("target", to);
                mounts.push(
                    mount
                        .and("readonly", options.contains(&"ro").then_some(true))
                        .and("driver", Some(plugin).unless("local")),
                );
                return None;
            }
            let options = if options.is_empty() { String::new() } else { format!(":{}", options.join(",")) };
            Some(format!("{}:{to}{options}", source(from, statics)))
        };
        volumes.with(volumes.value.iter().filter_map(convert).collect())
    });
    let blocks = fields.blocks("mount").into_iter().chain(fields.blocks("mounts"));
    mounts.extend(blocks.map(|fields| mount(fields, statics)));
    (volumes, mounts)
}

fn mount(mut fields: Fields, statics: &Statics) -> Draft {
    let kind = fields.choice("type", &["bind", "volume", "tmpfs"]).or_default_to("volume".into(), &fields.place);
    let from =
        fields.text("source").map(|it| it.map(|it| if kind.value == "bind" { source(&it, statics) } else { it }));
    let (mut of_bind, mut of_volume, mut of_memory) = (
        fields.block_or_empty("bind_options"),
        fields.block_or_empty("volume_options"),
        fields.block_or_empty("tmpfs_options"),
    );
    of_volume.ignore(&["labels"], "Drover does not label Docker's volumes");
    of_volume.refuse(&["no_copy"], "create the volume beforehand, with a file in it");
    of_memory.refuse(&["mode"], "a tmpfs can be written to by every user of the container");
    let mut plugin = of_volume.block_or_empty("driver_config");
    Draft::new(&fields.place)
        .and("type", kind)
        .and("source", from)
        .and("target", fields.text("target"))
        .and("readonly", fields.switch("readonly"))
        .and("propagation", of_bind.text("propagation").unless("rprivate"))
        .and("size", bytes(&mut of_memory, "size"))
        .and("driver", plugin.text("name").unless("local"))
        .and("options", plugin.table("options"))
}

fn device(mut fields: Fields) -> Draft {
    let outside = fields.text("host_path");
    let inside =
        fields.text("container_path").filter(|it| outside.as_ref().is_none_or(|outside| outside.value != it.value));
    let draft = Draft::new(&fields.place).and("hostPath", outside).and("containerPath", inside);
    draft.and("cgroupPermissions", fields.text("cgroup_permissions").unless("rwm"))
}
