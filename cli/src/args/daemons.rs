//! The flags of `dev`, `server` and `agent`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use drover_apiserver::store::EtcdAccess;
use drover_client::ServerUrl;
use drover_node_agent::Network;
use drover_schemas::{Cpu, Driver, Duration, HostVolume, IndexSet, Memory, names};

use super::{LogArgs, checked, label};

#[derive(Args)]
pub(crate) struct EtcdArgs {
    /// Keep the cluster in this etcd instead of the embedded store
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    etcd: Vec<String>,
    /// What the cluster's keys in etcd start with [default: /drover]
    #[arg(long, value_name = "PREFIX", requires = "etcd")]
    etcd_prefix: Option<String>,
    /// The authority of etcd's certificates, for https:// URLs
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca_file: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd_ca_file", "etcd_key_file"])]
    etcd_cert_file: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "etcd_cert_file")]
    etcd_key_file: Option<PathBuf>,
    /// A user of etcd
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,
    /// Holds that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
    /// Leave the compaction of etcd's history to etcd, or to its other users
    #[arg(long, requires = "etcd")]
    etcd_no_compaction: bool,
}

impl From<EtcdArgs> for EtcdAccess {
    fn from(args: EtcdArgs) -> Self {
        Self {
            urls: args.etcd,
            prefix: args.etcd_prefix,
            ca_file: args.etcd_ca_file,
            identity: args.etcd_cert_file.zip(args.etcd_key_file),
            user: args.etcd_user.zip(args.etcd_password_file),
            leaves_history: args.etcd_no_compaction,
        }
    }
}

#[derive(Args)]
pub(crate) struct TlsArgs {
    /// Further host names and addresses for the server's certificate
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = host_name)]
    pub tls_names: Vec<String>,
    /// Your own certificate chain, for clients that ask for one of its host names. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// How long a certificate that the server issues itself is valid. It is replaced half way
    #[arg(long, value_name = "DURATION", default_value = "90d", value_parser = at_least(5))]
    pub certificate_lifetime: Duration,
}

#[derive(Args)]
pub(crate) struct StoreArgs {
    /// The address to listen on. Port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7646", value_parser = listen_address)]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub etcd: EtcdArgs,
    #[command(flatten)]
    pub tls: TlsArgs,
    /// The cluster's key [default: cluster-key in the data folder]
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// How long a node may be silent before it is not ready
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = at_least(1))]
    pub node_timeout: Duration,
    /// How long finished allocations, old versions, events and dead nodes are kept
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    pub gc_after: Duration,
    /// Lets a node set those of its own labels whose keys begin with one of these, such as meta.example.com/
    #[arg(long, value_name = "PREFIXES", value_delimiter = ',', value_parser = label_prefix)]
    pub node_label_prefixes: Vec<String>,
}

#[derive(Args)]
pub(crate) struct NodeArgs {
    /// The node's name [default: the host's]
    #[arg(long, value_parser = checked(names::node_name))]
    pub name: Option<String>,
    /// A label for the node, set when it first joins
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// The CPU to offer, such as 4 or 1500m [default: 95% of the host's]
    #[arg(long)]
    pub cpu: Option<Cpu>,
    /// The memory to offer, such as 8Gi [default: 95% of the host's]
    #[arg(long)]
    pub memory: Option<Memory>,
    /// The value of the label drover.dev/datacenter
    #[arg(long, default_value = "dc1", value_parser = checked(names::label_value))]
    pub datacenter: String,
    /// Take only the jobs whose nodePool is this one, or all
    #[arg(long, value_name = "NAME", default_value = names::DEFAULT_POOL, value_parser = checked(names::part_name))]
    pub node_pool: String,
    /// The value of the label drover.dev/class
    #[arg(long, value_name = "NAME", value_parser = checked(names::label_value))]
    pub node_class: Option<String>,
    /// The CPUs that tasks may reserve as cores, such as 2-7 [default: all, and with --cpu none]
    #[arg(long, value_name = "IDS", value_parser = cores)]
    pub cores: Option<IndexSet>,
    /// One device that a task can claim, such as nvidia/gpu/a100=/dev/nvidia0. Join the files that go with it by +
    #[arg(long = "device", value_name = "NAME=PATH", value_parser = device)]
    pub devices: Vec<(String, String)>,
    /// The node's address, or the interface that has it [default: that of the default route]
    #[arg(long, value_name = "ADDR|INTERFACE")]
    pub advertise: Option<String>,
    /// A network that ports can name, such as private=10.0.0.0/8 or public=eth1
    #[arg(long = "host-network", value_name = "NAME=RANGE|INTERFACE|ADDR", value_parser = host_network)]
    pub host_networks: Vec<(String, Network)>,
    /// The folders of CNI plugins
    #[arg(
        long,
        value_name = "DIRS",
        value_delimiter = ',',
        default_value = "/opt/cni/bin,/usr/lib/cni,/usr/libexec/cni"
    )]
    pub cni_path: Vec<PathBuf>,
    /// The folder of the CNI networks that groups can name
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/config")]
    pub cni_config_dir: PathBuf,
    /// The interface that groups of the network mode bridge join
    #[arg(long, value_name = "NAME", default_value = "drover0", value_parser = interface)]
    pub bridge_name: String,
    /// The addresses on that bridge
    #[arg(long, value_name = "RANGE", default_value = "172.26.80.0/20", value_parser = subnet)]
    pub bridge_subnet: String,
    /// A folder that jobs of any namespace may mount as a volume. End it with :ro to allow only reading
    #[arg(long = "host-volume", value_name = "NAME=PATH", value_parser = host_volume)]
    pub host_volumes: Vec<(String, HostVolume)>,
    /// Answer DNS queries for NAME.service.drover and .consul there, to anyone who asks. Containers use an address with port 53
    #[arg(long, value_name = "ADDRS", value_delimiter = ',', value_parser = dns_address)]
    pub dns: Vec<SocketAddr>,
    /// Where it forwards this machine's queries for other names [default: the name servers of /etc/resolv.conf]
    #[arg(long, value_name = "ADDRS", value_delimiter = ',', value_parser = upstream_address)]
    pub dns_upstream: Vec<SocketAddr>,
    /// The most that one artifact may be, as downloaded and as unpacked
    #[arg(long, value_name = "AMOUNT", default_value = "10Gi")]
    pub artifact_max_size: Memory,
    /// How long one artifact may take. Its group's startDeadline holds too
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = at_least(1))]
    pub artifact_timeout: Duration,
    /// Allow artifacts from link-local addresses, where clouds hand out a machine's credentials
    #[arg(long)]
    pub allow_link_local: bool,
    /// Make the tasks' cgroups beneath this one, such as /drover [default: beneath the agent's own]
    #[arg(long, value_name = "PATH", value_parser = cgroup_path)]
    pub cgroup_parent: Option<PathBuf>,
    /// Allow privileged containers, and whatever else gives one more than Docker's defaults
    #[arg(long)]
    pub allow_privileged: bool,
    /// Allow containers to mount the host's paths and Docker's volumes, and artifacts to be the host's files
    #[arg(long)]
    pub allow_host_paths: bool,
    /// How long to keep the logs of finished allocations, their folders until they are collected, and unused images and artifacts
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    pub keep_for: Duration,
    /// How many finished allocations keep their folders and logs. The logs of collected ones count too
    #[arg(long, value_name = "COUNT", default_value = "1000")]
    pub keep_allocs: usize,
    /// How many unused images to keep, of those that the agent has pulled
    #[arg(long, value_name = "COUNT", default_value = "20")]
    pub keep_images: usize,
    /// With less free disk, the node takes no new work and keeps less [default: 5% of the disk, up to 5Gi]
    #[arg(long, value_name = "AMOUNT")]
    pub min_free_disk: Option<Memory>,
    /// Read /proc and /sys below this folder, to rehearse an odd host
    #[arg(long, hide = true)]
    pub host_root: Option<PathBuf>,
    /// Take this for the kernel's boot id, to rehearse a restart of the node
    #[arg(long, hide = true, env = "DROVER_BOOT_ID")]
    pub boot_id: Option<String>,
}

#[derive(Args)]
pub(crate) struct DevArgs {
    /// Where to keep its data [default: ~/.local/state/drover/dev]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A manifest, a Nomad job file, or a folder of them, to apply once it is up
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub job_files: super::JobFileArgs,
    #[command(flatten)]
    pub store: StoreArgs,
    #[command(flatten)]
    pub node: NodeArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

#[derive(Args)]
pub(crate) struct ServerArgs {
    /// Where to keep its data. It writes kubeconfig and join-token there
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// The URLs by which clients reach it, for its certificate and its kubeconfig
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    pub advertise: Vec<ServerUrl>,
    #[command(flatten)]
    pub store: StoreArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

#[derive(Args)]
pub(crate) struct AgentArgs {
    /// Where to keep its state, and its tasks' folders and logs
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// The servers to dial
    #[arg(long = "server", value_name = "URLS", value_delimiter = ',', required = true)]
    pub servers: Vec<ServerUrl>,
    /// A copy of join-token from a server's data folder
    #[arg(long, value_name = "FILE")]
    pub token_file: PathBuf,
    /// The drivers to offer. raw_exec gives jobs the agent's own rights, so it is off unless it is named here
    #[arg(long, value_delimiter = ',', value_parser = driver, default_value = "exec,docker,java,qemu")]
    pub drivers: Vec<Driver>,
    /// On SIGTERM, drain the node with this deadline before exiting. SIGINT still exits at once
    #[arg(long, value_name = "DURATION")]
    pub drain_on_shutdown: Option<Duration>,
    #[command(flatten)]
    pub node: NodeArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let spelled = text.strip_prefix("localhost:").map_or_else(|| text.to_owned(), |port| format!("127.0.0.1:{port}"));
    spelled.parse().map_err(|_| "give an IP address and a port, such as 0.0.0.0:7646 or [::]:7646".into())
}

fn dns_address(text: &str) -> Result<SocketAddr, String> {
    let address = text.parse().map(|address| SocketAddr::new(address, 53)).or_else(|_| text.parse());
    // An answer has to come from the address that was asked.
    let address = address.ok().filter(|it: &SocketAddr| !it.ip().is_unspecified() && it.port() != 0);
    address.ok_or_else(|| "give one of the host's own addresses, such as 127.0.0.1:8600 or 172.17.0.1".into())
}

fn upstream_address(text: &str) -> Result<SocketAddr, String> {
    dns_address(text).map_err(|_| "give a name server's address, such as 10.0.0.2 or 127.0.0.1:5353".into())
}

fn host_network(text: &str) -> Result<(String, Network), String> {
    let (name, network) =
        text.split_once('=').filter(|(_, it)| !it.is_empty()).ok_or("give it as private=10.0.0.0/8")?;
    names::part_name(name).and(network.parse()).map(|network| (name.into(), network))
}

fn cores(text: &str) -> Result<IndexSet, String> {
    let is_plausible = |ids: &IndexSet| ids.iter().next_back().is_some_and(|last| last < 1024);
    text.parse().ok().filter(is_plausible).ok_or_else(|| "give the ids of CPUs in rising order, such as 2-7,12".into())
}

fn device(text: &str) -> Result<(String, String), String> {
    let given = text.split_once('=').filter(|(_, paths)| paths.split('+').all(|path| path.starts_with('/')));
    let (name, paths) = given.ok_or("give it as nvidia/gpu=/dev/nvidia0+/dev/nvidiactl")?;
    drover_schemas::device_name(name).map(|()| (name.into(), paths.into()))
}

fn interface(text: &str) -> Result<String, String> {
    names::part_name(text)?;
    if text.len() <= 15 { Ok(text.into()) } else { Err("Linux allows 15 characters".into()) }
}

fn subnet(text: &str) -> Result<String, String> {
    let parts =
        text.split_once('/').and_then(|(base, bits)| base.parse::<std::net::Ipv4Addr>().ok().zip(bits.parse().ok()));
    let is_range = parts.is_some_and(|(base, bits): (_, u32)| (8..=29).contains(&bits) && base.to_bits() << bits == 0);
    if is_range {
        Ok(text.into())
    } else {
        Err("give an IPv4 range by its first address, such as 172.26.80.0/20".into())
    }
}

fn host_volume(text: &str) -> Result<(String, HostVolume), String> {
    let (name, path) = text.split_once('=').filter(|(_, it)| it.starts_with('/')).ok_or("give it as data=/srv/data")?;
    let (path, read_only) = path.strip_suffix(":ro").map_or((path, false), |path| (path, true));
    // As a job file's `source` is spelled, so that the two meet.
    let is_nomads = name.contains(|c: char| c.is_ascii_alphanumeric());
    let name = if is_nomads { drover_jobspec::volume_name(name) } else { name.into() };
    names::long_name(&name).map(|()| (name, HostVolume { path: path.into(), read_only }))
}

fn at_least(seconds: u64) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        let span: Duration = text.parse()?;
        if span >= Duration::seconds(seconds) { Ok(span) } else { Err(format!("it must be at least {seconds}s")) }
    }
}

fn host_name(text: &str) -> Result<String, String> {
    let name = text.to_lowercase();
    let is_valid = name.parse::<std::net::IpAddr>().is_ok() || names::long_name(name.trim_start_matches("*.")).is_ok();
    if is_valid { Ok(name) } else { Err("give a host name or an IP address, without a port".into()) }
}

fn driver(text: &str) -> Result<Driver, String> {
    let known = Driver::ALL.map(Driver::name).join(", ");
    Driver::named(text).ok_or_else(|| format!("the drivers are: {known}"))
}

fn cgroup_path(text: &str) -> Result<PathBuf, String> {
    let is_plain = text.starts_with('/') && !text.split('/').any(|part| part == "..") && !text.starts_with("/sys/");
    if is_plain { Ok(text.into()) } else { Err("give it as /proc/self/cgroup does, such as /drover".into()) }
}

fn label_prefix(text: &str) -> Result<String, String> {
    let is_prefix = !text.is_empty() && names::label_key(&format!("{text}x")).is_ok();
    if is_prefix {
        Ok(text.into())
    } else {
        Err("give the beginning of a label's key, such as meta.example.com/".into())
    }
}
