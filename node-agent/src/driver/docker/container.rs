//! What Docker is asked to create for a run, if the agent allows it.

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, SocketAddr};

use bollard::models::{
    ContainerCreateBody, DeviceMapping, EndpointIpamConfig, EndpointSettings, HostConfig, HostConfigLogConfig,
    ImageConfig, NetworkingConfig, PortBinding, ResourcesUlimits,
};
use drover_schemas::{CONTAINER_LABEL_PREFIX, Cpu, IndexSet, Signal, Task, TaskConfig, Text};

use super::{Failure, anchor, mount};
use crate::dns;
use crate::driver::shell::{self, Expanded};
use crate::driver::{RunId, RunSpec};

/// What containers may have only with the operator's consent.
#[derive(Clone, Copy, Default)]
pub struct Permissions {
    pub privileged: bool,
    pub host_paths: bool,
}

pub(crate) fn label(name: &str) -> String {
    format!("{CONTAINER_LABEL_PREFIX}{name}")
}

pub(super) fn name(id: &RunId) -> String {
    format!("drover-{}-{}-{}", id.task, id.allocation, id.number)
}

/// It looks at the sources of mounts, so it may block.
pub(super) fn describe(
    id: &RunId,
    spec: &RunSpec,
    node: &str,
    permissions: Permissions,
    dns: &[SocketAddr],
) -> Result<ContainerCreateBody, String> {
    let RunSpec { task, env, port_map, network, cpus, .. } = spec;
    let config = &task.config;
    if let Some(what) = config.privilege().filter(|_| !permissions.privileged) {
        return Err(format!("{what} needs an agent with --allow-privileged"));
    }

    let is_on_host_network = config.network_mode.as_deref() == Some("host");
    let mapped = port_map.iter().filter(|_| !is_on_host_network);
    let mut bindings: HashMap<String, Option<Vec<PortBinding>>> = HashMap::new();
    for ((address, outside, inside), protocol) in mapped.flat_map(|ports| [(ports, "tcp"), (ports, "udp")]) {
        let binding = PortBinding { host_ip: address.map(|it| it.to_string()), host_port: Some(outside.to_string()) };
        bindings.entry(format!("{inside}/{protocol}")).or_default().get_or_insert_default().push(binding);
    }
    let ours = [("node", node), ("allocation", &id.allocation), ("task", &id.task)]
        .map(|(name, value)| (label(name), value.to_owned()));
    let (bytes, command) =
        (task.memory_limit().0.cast_signed(), [words(config.command.as_slice()), words(&config.args)].concat());
    // In its group's network, it has files of its own for these.
    let own_network = |texts: Vec<String>| Some(texts).filter(|all| !all.is_empty() && network.is_none());
    let name_servers = match &config.dns_servers[..] {
        [] if network.is_none() => dns::resolvers(dns, is_on_host_network)
            .map_err(|error| format!("cannot find the node's addresses: {error}"))?,
        given => words(given),
    };
    let ulimit = |(name, limits): (&String, &Text)| {
        let (soft, hard) = drover_schemas::ulimit(limits).unzip();
        ResourcesUlimits { name: Some(name.clone()), soft, hard }
    };
    Ok(ContainerCreateBody {
        image: text(&config.image),
        cmd: (!command.is_empty()).then_some(command),
        entrypoint: config.entrypoint.as_deref().map(words),
        env: Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
        user: text(&task.user),
        working_dir: text(&config.work_dir),
        hostname: text(&config.hostname),
        labels: Some(table(&config.labels).into_iter().chain(ours).collect()),
        exposed_ports: Some(bindings.keys().cloned().collect()),
        // These two are for when Docker itself stops the container.
        stop_signal: task.kill_signal.map(Signal::name),
        stop_timeout: task.kill_timeout.map(|grace| std::time::Duration::from(grace).as_secs_f64().ceil() as i64),
        open_stdin: Some(config.interactive),
        tty: Some(config.tty),
        networking_config: endpoint(config),
        host_config: Some(HostConfig {
            memory: Some(bytes),
            memory_swap: Some(bytes),
            memory_reservation: task.resources.memory_max.map(|_| task.resources.memory.0.cast_signed()),
            cpu_shares: Some(task.reserved().cpu.shares().cast_signed()),
            cpu_period: Some(Cpu::PERIOD.cast_signed()),
            cpu_quota: task.cpu_limit().map(|cpu| cpu.quota().cast_signed()),
            cpuset_cpus: cpus.as_ref().map(IndexSet::as_list),
            pids_limit: Some(config.pids_limit().into()),
            log_config: Some(logging(task)),
            network_mode: match network {
                Some(_) => Some(format!("container:{}", anchor::name(&id.allocation))),
                None => config.network_mode.clone(),
            },
            dns: own_network(name_servers),
            dns_search: own_network(words(&config.dns_search_domains)),
            dns_options: own_network(words(&config.dns_options)),
            extra_hosts: own_network(words(&config.extra_hosts)),
            port_bindings: Some(bindings),
            mounts: Some(mount::all(id, spec, permissions)?),
            devices: Some(devices(spec)),
            ulimits: Some(config.ulimit.iter().map(ulimit).collect()),
            sysctls: Some(table(&config.sysctl)),
            shm_size: config.shm_size.map(|size| size.0.cast_signed()),
            cap_add: Some(config.cap_add.clone()),
            cap_drop: Some(config.cap_drop.clone()),
            privileged: Some(config.privileged),
            security_opt: Some(words(&config.security_opt)),
            readonly_rootfs: Some(config.readonly_rootfs),
            init: config.init.then_some(true),
            group_add: Some(words(&config.group_add)),
            pid_mode: config.pid_mode.clone(),
            ipc_mode: config.ipc_mode.clone(),
            uts_mode: config.uts_mode.clone(),
            userns_mode: config.userns_mode.clone(),
            cgroupns_mode: config.cgroupns.as_ref().and_then(|mode| mode.parse().ok()),
            runtime: config.runtime.clone(),
            oom_score_adj: config.oom_score_adj.map(Into::into),
            ..HostConfig::default()
        }),
        ..ContainerCreateBody::default()
    })
}

/// The image's entrypoint may be a shell, which then reads one of the task's arguments as its script.
pub(super) fn use_image(
    body: &mut ContainerCreateBody,
    spec: &RunSpec,
    name: &str,
    image: ImageConfig,
) -> Result<(), String> {
    body.image = Some(name.into());
    if let (None, Some(entrypoint), Some(command)) = (&body.entrypoint, image.entrypoint, &mut body.cmd) {
        let words = entrypoint.iter().map(|word| Expanded::authored(word)).chain(spec.command_line.iter().cloned());
        let words = shell::command_line(&Vec::from_iter(words)).map_err(|cause| format!("its config {cause}"))?;
        *command = words.into_iter().skip(entrypoint.len()).collect();
    }
    Ok(())
}

/// Takes away the agent's addresses that the container's network does not lead to. Without any, Docker decides.
pub(super) async fn keep_reachable_dns(
    docker: &bollard::Docker,
    body: &mut ContainerCreateBody,
    config: &TaskConfig,
) -> Result<(), Failure> {
    let mode = config.network_mode.as_deref().unwrap_or("bridge");
    let servers = body.host_config.as_mut().and_then(|it| it.dns.as_mut());
    let Some(servers) = servers.filter(|_| config.dns_servers.is_empty() && mode != "host") else { return Ok(()) };
    let network = match docker.inspect_network(mode, None).await {
        // Creating the container says what is wrong with it.
        Err(error) if super::is_missing(&error) => return Ok(()),
        found => found?,
    };
    let reaches_host = !network.driver.as_deref().is_some_and(crate::network::hides_host);
    let has_ipv6 = network.enable_ipv6 == Some(true);
    servers.retain(|server| reaches_host && (has_ipv6 || server.parse::<Ipv4Addr>().is_ok()));
    Ok(())
}

/// An older engine would pass over the address in silence.
pub(super) async fn check_engine(docker: &bollard::Docker, config: &TaskConfig) -> Result<(), Failure> {
    if config.mac_address.is_none() {
        return Ok(());
    }
    let minor = docker.version().await?.api_version.and_then(|it| it.strip_prefix("1.")?.parse::<u32>().ok());
    if minor.is_some_and(|minor| minor < 44) {
        Err(Failure::Refused("macAddress needs Docker 25 or later".into()))
    } else {
        Ok(())
    }
}

fn text(text: &Option<Text>) -> Option<String> {
    text.clone().map(|text| text.0)
}

fn words(texts: &[Text]) -> Vec<String> {
    texts.iter().map(|text| text.0.clone()).collect()
}

pub(super) fn table(entries: &BTreeMap<String, Text>) -> HashMap<String, String> {
    entries.iter().map(|(key, value)| (key.clone(), value.0.clone())).collect()
}

/// Docker's own copy of the log only has to bridge a restart of Docker. For other drivers it keeps a bounded cache.
fn logging(task: &Task) -> HostConfigLogConfig {
    // Unlike `json-file`, `local` keeps bytes that are not UTF-8.
    let kind = task.config.logging.as_ref().map_or("local", |logging| &logging.kind);
    let bounds =
        [("max-size", task.logs.max_file_size().0.to_string()), ("max-file", task.logs.max_files().to_string())];
    let bounds = bounds.into_iter().filter(|_| ["json-file", "local"].contains(&kind));
    // Docker refuses to compress a log of one file.
    let bounds = bounds.chain((kind == "local").then(|| ("compress", "false".to_owned())));
    let given = task.config.logging.iter().flat_map(|logging| table(&logging.config));
    let config = bounds.map(|(key, value)| (key.into(), value)).chain(given).collect();
    HostConfigLogConfig { typ: Some(kind.into()), config: Some(config) }
}

fn endpoint(config: &TaskConfig) -> Option<NetworkingConfig> {
    let (ipv4_address, ipv6_address) = (text(&config.ipv4_address), text(&config.ipv6_address));
    let addresses = EndpointIpamConfig { ipv4_address, ipv6_address, ..EndpointIpamConfig::default() };
    let settings = EndpointSettings {
        aliases: Some(words(&config.network_aliases)).filter(|all| !all.is_empty()),
        ipam_config: Some(addresses).filter(|it| *it != EndpointIpamConfig::default()),
        mac_address: text(&config.mac_address),
        ..EndpointSettings::default()
    };
    let network = config.network_mode.clone().unwrap_or_else(|| "bridge".into());
    (settings != EndpointSettings::default())
        .then(|| NetworkingConfig { endpoints_config: Some([(network, settings)].into()) })
}

fn devices(RunSpec { task, devices: granted, .. }: &RunSpec) -> Vec<DeviceMapping> {
    let mapping = |outside: String, inside: Option<String>, rights: Option<String>| DeviceMapping {
        path_in_container: inside.or_else(|| Some(outside.clone())),
        path_on_host: Some(outside),
        cgroup_permissions: rights.or_else(|| Some("rwm".into())),
    };
    let asked = task.config.devices.iter();
    let asked =
        asked.map(|it| mapping(it.host_path.0.clone(), text(&it.container_path), it.cgroup_permissions.clone()));
    granted.iter().map(|path| mapping(path.display().to_string(), None, None)).chain(asked).collect()
}
